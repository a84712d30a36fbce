"""The vocabulary of a trace, and its file. The format is public; these modules are not."""
