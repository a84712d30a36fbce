"""Rules over the replayed state, and the findings that they lead to. Private."""
