"""The Triton model repository, and the adapters behind its `model.py` files. Internal: use `speechrt serve`."""
