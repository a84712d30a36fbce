"""Views of a run over time, for `tracerec replay`, the HTML page and the Perfetto export."""
