"""What the tests record and run programs with."""
