"""Runs inside the job (probes, journal) and beside it (supervisor). Private."""
