"""Skips the steps that repeat, with the same result as replaying them. `folder` has the design."""
