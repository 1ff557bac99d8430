"""The control connection, and the links that carry fragments and weights beside it."""
