"""Converted models to verified engines. Internal: use `speechrt build`."""
