"""Leaves findings out of a report: by rule, step, ignore comment or baseline."""
