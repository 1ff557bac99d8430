"""How the script's objects and settings reach another process."""
