"""Start, watch and stop nodes."""
