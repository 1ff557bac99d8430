"""What a worker does: it steps envs with the policy and records the steps."""
