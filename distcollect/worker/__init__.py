"""One worker: it builds an env and a policy, and packs what the loop collects."""
