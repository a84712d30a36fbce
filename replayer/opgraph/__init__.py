"""Questions about the dataflow graph of an op window."""
