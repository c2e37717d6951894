"""Engines for CosyVoice."""
