"""Token-by-token generation: model runners, the sampler, and the decoders that join the two."""
