"""Voices that users save."""
