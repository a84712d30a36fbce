"""Replays a captured step with its values, on a CPU."""
