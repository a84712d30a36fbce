"""Breaks correct training loops one call at a time, and compares findings with final weights."""
