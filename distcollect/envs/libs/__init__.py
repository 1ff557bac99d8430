"""A file or folder for each env library."""
