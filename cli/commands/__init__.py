"""One module for each command. They parse and delegate."""
