"""Drives a trace's events through the state, and reports what happens to observers."""
