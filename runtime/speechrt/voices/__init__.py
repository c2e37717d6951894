"""Saved and preset voices: how they are stored, checked, found and encoded."""
