"""The Triton model repository, and the adapters behind its `model.py` files. Its Python API is internal."""
