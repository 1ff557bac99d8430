"""What a run tells its user: statistics, the episode log, events and the status file."""
