"""What made up a process's peak of memory, and what another batch size would need."""
