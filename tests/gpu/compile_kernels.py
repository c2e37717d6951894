"""Compiles every kernel variant that the families use at their published sizes, and prints its resources as JSON lines.

The argument is a compute capability, such as 90. The real launchers run on the pretend device, so it needs no GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget

from tests import pretend_cuda
from tests.helpers import stage_calls
from tests.helpers.drawn_models import drawn_deployment
from tests.pretend_cuda import kernels
from tests.pretend_cuda.tensors import unwrapped

#: Each takes the FP16 sites of `mixed`, and gives those that stay.
PRECISIONS = {
    "mixed": lambda sites: sites,
    "promoted": lambda sites: [s for s in sites if not re.match(r"blocks\.[19]\.values|llm\w*\.(1\.qkv|2\.out)", s)],
    "fp32 cache": lambda sites: [site for site in sites if site != "llm.cache"],
    "fp32": lambda sites: [],
}


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "tf32": ".tf32" in kernel.asm["ptx"],
    }


def main(capability):
    target, seen, context = GPUTarget("cuda", capability, 32), set(), {}
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def launch(self, grid, *args, **constants):
        kernel = self._kernel.run(*unwrapped(args), grid=grid, warmup=True, **constants)
        if (key := (kernel.hash, context["precision"])) not in seen:
            seen.add(key)
            print(json.dumps(context | resources(kernel)), flush=True)

    with pretend_cuda.installed(has_values=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels._Kernel, "_launch", launch)
        patch.setenv("SPEECHRT_CUDA_GRAPHS", "0")
        for family in ("cosyvoice3", "cosyvoice2", "voxcpm2", "vibevoice"):
            with tempfile.TemporaryDirectory() as folder:
                mixed = drawn_deployment(f"random:{family}", Path(folder), promoted_blocks=2, steps=2)
                for precision, kept in PRECISIONS.items():
                    context.update(family=family, precision=precision)
                    manifest = replace(mixed.manifest, fp16_sites=kept(mixed.manifest.fp16_sites))
                    deployment = stage_calls.with_memory_plan(replace(mixed, manifest=manifest))
                    for name in deployment.family.stage_names[1:]:
                        with stage_calls.CALLS[name](deployment.load_stage(name), deployment, 2) as call:
                            call()


if __name__ == "__main__":
    main(int(sys.argv[1]))
