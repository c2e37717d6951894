"""Turns written text into segments that a model can speak."""
