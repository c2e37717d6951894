"""Stand-ins for machines with other GPUs and libraries."""

from types import SimpleNamespace

import pytest
import torch

from speechrt_build import recipe


def pretend(monkeypatch, capability, installed):
    """`capability` is None for no GPU. `installed` has the versions of TensorRT's modules."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(recipe, "library_version", installed.get)
    monkeypatch.setattr(recipe, "_tensorrt_libraries", lambda: [name for name in recipe.LIBRARIES if name in installed])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    if capability:
        gpu = SimpleNamespace(name="a GPU", major=capability[0], minor=capability[1], total_memory=24 << 30)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu.name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
