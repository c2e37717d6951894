"""Pointers into the pretend device's memory, for libraries that take an address and not a tensor."""

import itertools
import weakref
from types import SimpleNamespace

import numpy as np
import torch

from tests.pretend_cuda.tensors import CudaTensor

#: An address is the number of an allocation, followed by this many bits of offset.
_OFFSET_BITS = 40
_NUMBERS = itertools.count(1)
_ALLOCATIONS = weakref.WeakValueDictionary()


def install(patch):
    def as_tensor(data, *args, real=torch.as_tensor, **options):
        if not (isinstance(data, SimpleNamespace) and hasattr(data, "__cuda_array_interface__")):
            return real(data, *args, **options)
        interface = data.__cuda_array_interface__
        dtype = getattr(torch, np.dtype(interface["typestr"]).name)
        return tensor_at(interface["data"][0], interface["shape"], dtype)

    patch.setattr(CudaTensor, "data_ptr", _address_of, raising=False)
    patch.setattr(torch, "as_tensor", as_tensor)


def _address_of(tensor):
    allocation = tensor.allocation
    if not hasattr(allocation, "number"):
        allocation.number = next(_NUMBERS)
        _ALLOCATIONS[allocation.number] = allocation
    return (allocation.number << _OFFSET_BITS) + tensor.storage_offset() * tensor.element_size()


def tensor_at(address, shape, dtype):
    """Gives a contiguous view of the memory at this address, which must still be allocated and large enough."""
    number, offset = divmod(address, 1 << _OFFSET_BITS)
    allocation = _ALLOCATIONS.get(number)
    if allocation is None or offset + torch.Size(shape).numel() * dtype.itemsize > allocation.storage.nbytes():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    values = torch.empty(0, dtype=dtype, device=allocation.storage.device)
    values.set_(allocation.storage, offset // dtype.itemsize, tuple(shape))
    return CudaTensor(values, SimpleNamespace(allocation=allocation, is_inference=torch.is_inference_mode_enabled))
