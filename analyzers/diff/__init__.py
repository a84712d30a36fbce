"""Finds the first step at which two runs diverge."""
