"""Writes a data set in another format, through that format's own library. Each format is a file."""
