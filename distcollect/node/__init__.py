"""What runs on a node, around its workers."""
