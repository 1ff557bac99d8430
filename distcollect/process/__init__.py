"""What a process of ours may use, how it starts and ends, and what it passes on to the user."""
