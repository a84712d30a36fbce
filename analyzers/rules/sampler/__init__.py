"""Rules about samplers and data loaders."""
