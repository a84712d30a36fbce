"""Where traces are found: files, folders and zips, and how they add up to runs."""
