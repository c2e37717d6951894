"""Engines for VibeVoice-Realtime."""
