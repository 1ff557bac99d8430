"""The public collectors: argument checks, topologies and batch assembly."""
