"""The model families, each in its folder, and the interface through which shared code reaches them."""
