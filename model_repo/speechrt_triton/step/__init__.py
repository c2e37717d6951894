"""The Triton models that make up the ensemble. Each runs one or more of the pipeline's stages."""
