"""What the learner and the workers both know about the data."""
