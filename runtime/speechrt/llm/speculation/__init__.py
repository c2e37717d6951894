"""Lossless speculative decoding: a draft proposes tokens, and the LLM checks them in one pass."""
