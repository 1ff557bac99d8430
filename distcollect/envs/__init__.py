"""One batched, array-level env interface with a TensorDict face, and one file for each library."""
