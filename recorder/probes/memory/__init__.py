"""Probes for memory counters, leaks and what keeps memory alive."""
