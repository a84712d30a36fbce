"""Views of a run over time, for `tracerec replay` and the Perfetto export."""
