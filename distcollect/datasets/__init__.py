"""Data sets on disk: their format, who writes what, and how they are read. Only their users import pyarrow."""
