"""Records how the process itself ends, fails or stalls."""
