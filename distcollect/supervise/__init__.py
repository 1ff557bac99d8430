"""Keeps nodes and their workers alive."""
