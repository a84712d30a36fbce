"""Rules about collectives and replicas."""
