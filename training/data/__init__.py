"""The corpus that `mini` is trained on, its features, and the test list."""
