"""The meta device stands in for a GPU: it refuses tensors left on the host, and any read of a result."""

import torch

from speechrt.cosyvoice.flow_cache import BlockTable
from speechrt.cosyvoice.flow_solver import Span
from speechrt.cosyvoice.parts import Parts

META = torch.device("meta")


def test_every_network_stays_on_its_device(seeded_model):
    parts = Parts(seeded_model, META)
    llm, solver, vocoder = parts.llm(), parts.flow_solver(1 << 24), parts.vocoder()
    context = parts.flow_encoder()(torch.arange(28), 0, 25, torch.zeros(20, 80), torch.ones(192))
    table, state = BlockTable(), vocoder.new_state()
    for end in (False, True):
        assert llm.extend({"a": [1, 7000], "b": [2]}).device == META
        assert solver.solve([Span(table, context, chunked=True, keep=True)])[0].device == META
        assert vocoder.feed([state], [torch.zeros(20, 80)], [end])[0].device == META
