"""Code shared by the families that have a diffusion head inside the LLM's loop, and a causal decoder of its latents."""
