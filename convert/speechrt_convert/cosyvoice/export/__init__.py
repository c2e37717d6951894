"""CosyVoice's LLM in the formats that other servers load."""
