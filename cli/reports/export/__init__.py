"""The formats of `tracerec export`."""
