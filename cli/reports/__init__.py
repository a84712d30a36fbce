"""One renderer for each report format."""
