"""The VibeVoice-Realtime family."""
