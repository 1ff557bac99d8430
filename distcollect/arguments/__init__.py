"""The collectors' arguments: their defaults, checks and descriptions."""
