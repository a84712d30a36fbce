"""The formats of `tracerec analyze`, apart from HTML: one module for each."""
