"""VoxCPM2 and VibeVoice on the GPU, or on the pretend device."""

from dataclasses import replace

import pytest

from speechrt import Speech
from speechrt.deployment import Deployment
from speechrt.models.spec import model_family
from speechrt_app.loading import converted
from speechrt_build.builder import build
from tests.gpu.paths import PATHS, recipe_for
from tests.support import LATENT, assert_close

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", LATENT)
def test_a_batch_from_graphs_equals_each_request_alone_and_eager(name, path, tmp_path):
    deployment = Deployment.open(build(converted(name, out=tmp_path / "out"), recipe_for(path)))
    assert ("audio from graphs" in deployment.manifest.checks) == (path != "onnx-fp32")
    assert ("llm.cache" in deployment.manifest.fp16_sites) == path.endswith("mixed")
    make = model_family(deployment.model.family).bench_request
    requests = [make(deployment.model, 0.4 + seed / 6, 1, seed) for seed in range(4)]
    with replace(deployment, options=replace(deployment.options, eager=True)).engine() as engine:
        expected = [Speech.join(engine._core.submit(request)) for request in requests]
    with deployment.engine(warm=True) as engine:
        for stream, alone in zip([engine._core.submit(request) for request in requests], expected, strict=True):
            assert_close(Speech.join(stream).samples, alone.samples, 1e-3 if engine.precision == "fp32" else 5e-2)
