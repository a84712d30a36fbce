"""Writes events and stacks to the ring buffer, behind a guard that protects the job. No torch."""
