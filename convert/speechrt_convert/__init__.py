"""Converts published checkpoints to the runtime's format. The package is internal: use `speechrt convert`."""
