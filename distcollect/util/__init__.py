"""Small tools that know nothing of collecting."""
