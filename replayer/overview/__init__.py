"""A whole run in a size that does not grow with its steps: what the HTML report shows."""
