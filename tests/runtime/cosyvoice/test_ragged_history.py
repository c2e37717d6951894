"""The fused estimator and its histories against their eager twins. Without a GPU, Triton interprets the kernel."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from speechrt.cosyvoice import ragged_history
from speechrt.cosyvoice.flow_cache import BlockTable, block_bytes
from speechrt.cosyvoice.flow_solver import Span
from speechrt.cosyvoice.paged_history import PagedHistory
from speechrt.cosyvoice.parts import Parts
from speechrt.cosyvoice.precision import FP32, Precision
from speechrt.cosyvoice.ragged_history import InPlaceHistory, SpanwiseHistory, check_kernel, fastest_history
from tests.support import CPU, ROOT, assert_close

DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
PROMOTED = Precision.mixed(4).promoted(["blocks.1.qk", "blocks.2.values", "blocks.3.ff"])


@pytest.mark.parametrize(("precision", "tolerance"), [(FP32, 2e-5), (PROMOTED, 1e-2)])
@pytest.mark.parametrize(("history", "device"), [(SpanwiseHistory, CPU), (InPlaceHistory, DEVICE)])
def test_ragged_batches_in_a_scattered_pool(odd_model, monkeypatch, history, device, precision, tolerance):
    if history is InPlaceHistory:
        pytest.importorskip("triton")
    monkeypatch.setattr("speechrt.cosyvoice.parts.fastest_history", lambda *_: history)
    results = []
    for eager in (False, True):
        parts = Parts(odd_model, device, precision, steps=1, eager=eager)
        solver = parts.flow_solver(7 * block_bytes(parts.config.flow, precision))
        for stored in (stored for layer in solver.cache.storage for stored in layer):
            stored[:, 2 * parts.config.flow.heads :] = torch.nan  # what no span has written must not be read
        context = torch.randn(200, 240, generator=torch.Generator().manual_seed(0)).to(device)
        a, b = BlockTable(), BlockTable()
        mels = solver.solve([Span(a, context[:65], True, True), Span(b, context[70:90], True, True)])
        mels += solver.solve([Span(a, context[60:120], True, True), Span(BlockTable(), context[:33], False, False)])
        mels += solver.solve([Span(b, context[90:130], True, True), Span(a, context[120:127], True, False)])
        assert (a.blocks, b.blocks) == ([1, 2, 3, 5, 6, 7], [4])
        results.append(torch.cat(mels))
    assert_close(*results, tolerance)


def test_the_kernel_at_the_published_head_and_block_size(parts):
    pytest.importorskip("triton")
    check_kernel(replace(parts.config.flow, heads=2, head_dim=64, depth=3), PROMOTED, DEVICE)


def test_a_wrong_kernel_is_found_and_its_twin_takes_over(parts, monkeypatch, caplog):
    monkeypatch.setattr(
        ragged_history, "check_kernel", lambda config, precision, _: check_kernel(config, precision, CPU)
    )
    monkeypatch.setattr(InPlaceHistory, "attend", lambda *call: PagedHistory.attend(*call))
    assert fastest_history(parts.config.flow, FP32, torch.device("cuda")) is InPlaceHistory
    monkeypatch.setattr(InPlaceHistory, "attend", lambda *call: 1.01 * PagedHistory.attend(*call))
    assert fastest_history(parts.config.flow, FP32, torch.device("cuda")) is PagedHistory
    assert "not the eager one" in caplog.text


@pytest.mark.slow
def test_the_kernel_compiles_for_an_h100_without_tf32(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.compile_kernel", "90"]
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    fp16, promoted = map(json.loads, done.stdout.splitlines())
    assert fp16["tensor_cores"] and not fp16["tf32"] and not promoted["tf32"]
    assert max(fp16["shared_bytes"], promoted["shared_bytes"]) < 99 << 10  # what an sm86 or sm89 has
