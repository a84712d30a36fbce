"""What a trace can say: the types of its definitions and events, and their numbers."""
