"""A run in the learner: its threads, weights, checkpoints and calls of envs."""
