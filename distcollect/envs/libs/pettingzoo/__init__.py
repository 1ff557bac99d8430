"""Multi-agent envs from PettingZoo. Nothing here imports it."""
