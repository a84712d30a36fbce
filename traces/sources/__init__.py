"""Finds traces in files, folders and zips, and groups them into runs."""
