"""Envs from gymnasium and legacy gym."""
