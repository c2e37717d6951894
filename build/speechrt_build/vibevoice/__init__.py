"""VibeVoice-Realtime."""
