"""The stepping loop, and all that it needs of an env."""
