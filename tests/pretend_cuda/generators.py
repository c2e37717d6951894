"""Random generators, which on CUDA work only for tensors of their own device."""

import torch

from tests.pretend_cuda import state

_HOST_DRAWS = [(torch, "rand"), (torch, "randn"), (torch, "randint")]
_HOST_DRAWS += [(torch.Tensor, name) for name in ("exponential_", "normal_", "uniform_")]
#: Whether each generator is the device's, by its address. The dispatcher hands on another Python object for it.
_IS_ON_DEVICE = {}


class Generator(torch.Generator):
    """It draws a CPU generator's numbers, so a seed gives the same tokens on the pretend device as on the CPU."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        _IS_ON_DEVICE[self._cdata] = torch.device(device).type == "cuda"

    @property
    def device(self):
        return torch.device("cuda", 0) if _IS_ON_DEVICE[self._cdata] else torch.device("cpu")


def check_use_on_device(generator):
    if not _IS_ON_DEVICE.get(generator._cdata):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if state.thread.capture is not None:
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode")


def _checked(draw):
    def call(*args, **kwargs):
        result = draw(*args, **kwargs)
        generator = kwargs.get("generator")
        if result.is_cpu and isinstance(generator, Generator) and generator.device.type == "cuda":
            raise RuntimeError("Expected a 'cpu' device type for generator but found 'cuda'")
        return result

    return call


def install(patch):
    patch.setattr(torch, "Generator", Generator)
    for owner, name in _HOST_DRAWS:
        patch.setattr(owner, name, _checked(getattr(owner, name)))
