"""Stands in for CUDA graphs on the CPU: it records a step's kernels, and replays them without its Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

#: These wait for the device, or copy from the host. Indexing by a mask waits too.
FORBIDDEN = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "unique", "lift_fresh")


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        name = kernel.__name__.split(".")[0]
        assert name not in FORBIDDEN and name != "repeat_interleave", f"{name} cannot be part of a CUDA graph"
        assert torch.Tag.nondeterministic_seeded not in kernel.tags or "attention" in name, f"{name} draws numbers"
        if name.startswith("index") and isinstance(args[1], list | tuple):
            assert not any(index is not None and index.dtype == torch.bool for index in args[1]), "a mask as an index"
        result = kernel(*args, **kwargs or {})
        self.calls.append((kernel, args, kwargs or {}, result))
        return result


def renewed(value, made):
    """With this replay's tensors in place of the recorded ones."""
    if isinstance(value, torch.Tensor):
        return made.get(id(value), value)
    return [renewed(item, made) for item in value] if isinstance(value, list | tuple) else value


class CpuRecorder:
    def __init__(self):
        self.recorded = self.replayed = 0

    def record(self, step):
        with Kernels() as kernels:
            outputs = step()

        def replay():
            made = {}
            for kernel, args, kwargs, recorded in kernels.calls:
                results = kernel(*renewed(args, made), **{key: renewed(x, made) for key, x in kwargs.items()})
                if isinstance(recorded, torch.Tensor):
                    made[id(recorded)] = results
                elif recorded is not None:
                    made.update(zip(map(id, recorded), results, strict=True))
            for output in outputs:
                output.copy_(made[id(output)])
            self.replayed += 1

        self.recorded += 1
        return replay, outputs
