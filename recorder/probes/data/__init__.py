"""Probes for data loaders, their samplers and their workers."""
