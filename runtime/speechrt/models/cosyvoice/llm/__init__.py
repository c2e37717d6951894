"""CosyVoice's second stage, in which a Qwen2 model generates speech tokens."""
