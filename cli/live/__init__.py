"""Following a run while it goes on: `tracerec watch`, and `run --watch`."""
