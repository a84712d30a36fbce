"""Removes private text from a trace, so that it can be shared."""
