"""CosyVoice's first stage, which turns text and a voice into the LLM's prompt."""
