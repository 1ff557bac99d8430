"""The public collectors, which check their arguments and start a run."""
