"""VibeVoice-Realtime checkpoints."""
