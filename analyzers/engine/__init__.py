"""Runs rules over a replay, and merges what they report into findings."""
