"""Explains a process's peak memory, and predicts it for another batch size."""
