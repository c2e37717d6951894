"""CosyVoice2 and CosyVoice3: a Qwen2 LLM, a flow-matching UNet or DiT, and the HiFT vocoder."""
