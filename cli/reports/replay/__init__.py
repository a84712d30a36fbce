"""What `tracerec replay` prints."""
