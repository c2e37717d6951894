"""CosyVoice checkpoints."""
