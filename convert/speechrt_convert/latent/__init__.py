"""Conversion for latent families, which have a diffusion head after each LLM step and a causal decoder of latents."""
