"""Builds verified engines from converted models. The package is internal: use `speechrt build`."""
