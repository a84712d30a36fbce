"""The state of training in one process. Rules read it, and only the engine writes it."""
