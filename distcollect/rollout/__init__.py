"""The stepping loop, the policy inside it, and the fragments that come out."""
