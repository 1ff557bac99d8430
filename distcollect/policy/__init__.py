"""What a policy holds, and how it is called."""
