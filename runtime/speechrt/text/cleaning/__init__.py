"""Turns text as it was written into plain text. Every step takes its input in pieces of any size."""
