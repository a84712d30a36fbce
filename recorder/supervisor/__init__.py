"""Runs the job, and moves what its processes record into the trace file."""
