"""What executes a compiled network."""
