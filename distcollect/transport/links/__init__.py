"""A file for each kind of data link."""
