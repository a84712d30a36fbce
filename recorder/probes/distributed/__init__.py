"""Probes for process groups and collectives."""
