"""Stages, the messages between them, and the threads and scheduler that drive them."""
