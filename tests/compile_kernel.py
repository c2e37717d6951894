"""Compiles the attention kernel at the published size, for the compute capability in its argument. It needs no GPU."""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from speechrt.cosyvoice.paged_kernel import _TILE, OPTIONS, attention_kernel

CONSTANTS = dict.fromkeys(["QUERY_STRIDE", "KEY_STRIDE", "VALUE_STRIDE"], 3072)
CONSTANTS |= {"SPAN_ROWS": 2, "HEADS": 16, "HEAD_DIM": 64, "PADDED_DIM": 64, "SCALE": 1 / 8, "BLOCK": 50, "TILE": _TILE}

if __name__ == "__main__":
    for keys in ("*fp16", "*fp32"):
        types = [keys, keys, "*fp16", keys, "*fp16", "*i64", "*i64", "*fp16", "i32", "i32"]
        signature = dict(zip(attention_kernel.arg_names, types + ["constexpr"] * len(CONSTANTS), strict=True))
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(8)}
        source = ASTSource(attention_kernel, signature, CONSTANTS, aligned)
        kernel = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), OPTIONS)
        ptx = kernel.asm["ptx"]
        print(
            json.dumps({"shared_bytes": kernel.metadata.shared, "tensor_cores": "mma" in ptx, "tf32": ".tf32" in ptx})
        )
