"""One module for each command. Each parses its arguments and delegates the work."""
