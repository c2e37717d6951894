import random

import pytest
import torch

from speechrt.models.cosyvoice.vocoder.speed import MelStretcher, stretch_whole
from tests.support import assert_close


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.25, 2.5, 4])
def test_any_chunks_give_what_upstream_gives_for_the_whole(speed):
    mel, draw = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)), random.Random(0)
    for _ in range(20):
        chunks = mel.tensor_split(sorted(draw.choices(range(201), k=draw.choice((2, 90)))))
        stretcher = MelStretcher(speed)
        out = [stretcher.feed(chunk, index == len(chunks) - 1) for index, chunk in enumerate(chunks)]
        assert_close(torch.cat(out), stretch_whole(mel, speed), 1e-4)
