"""CosyVoice: a Qwen2 LLM, a flow-matching DiT and the HiFT vocoder."""
