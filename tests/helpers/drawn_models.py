"""Seeded models whose weights are drawn on the device as they are loaded, so that full size needs no files."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

import torch

from speechrt.deployment import Deployment
from speechrt.formats.manifest import Manifest
from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.slot_cache import CACHE_SITE
from speechrt.layers.linear import Linear
from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice import networks
from speechrt.models.cosyvoice.config import SPEECH_TOKENIZER_FILE, Config
from speechrt.models.cosyvoice.precision import Precision, linear_site, site
from speechrt.models.cosyvoice.vocoder.hift_fused import rounded_parts
from speechrt_build.cosyvoice.export.estimator_graph import define_estimator, estimator_weights
from speechrt_build.cosyvoice.export.plans import estimator_profiles
from speechrt_build.tensorrt.network import TensorRTNetwork
from speechrt_convert.cosyvoice import seeded as cosyvoice
from speechrt_convert.cosyvoice.read_config import QWEN_FOLDER
from speechrt_convert.cosyvoice.tokenizer import build_tokenizer
from speechrt_convert.folder_files import write_tokenizer
from speechrt_convert.sources import SEEDED
from tests.helpers.latent_families import LATENT_CODE

#: Tables and layers that the stages keep in host memory.
_ON_HOST = ("embeddings", "timing", "loop.text")


def _drawn(name, shape, device):
    """The values keep every signal well inside FP16's range. A host tensor's rows overlap, so that it takes no time."""
    if len(shape) <= 1:
        return torch.randn(shape, device=device).mul_(0.1).add_(0 if name.endswith("bias") else 1)
    scale = 0.5 / math.sqrt(math.prod(shape[1:]))
    if device == "cpu":
        return torch.randn(sum(shape)).mul_(scale).as_strided(shape, [1] * len(shape))
    return torch.randn(shape, device=device).mul_(scale)


class _DrawnTensors(Mapping):
    def __init__(self, shapes):
        self._shapes = shapes

    def __getitem__(self, name):
        return _drawn(name, self._shapes[name], "cpu" if name in _ON_HOST else "cuda")

    def __contains__(self, name):
        return name in self._shapes

    def __iter__(self):
        return iter(self._shapes)

    def __len__(self):
        return len(self._shapes)


@dataclass(frozen=True)
class DrawnModel(ModelFolder):
    #: The converted tensors of a family that takes its weights by name.
    shapes: dict = field(default_factory=dict)

    def tensors(self, file, prefix):
        return _DrawnTensors(self.shapes)

    def network(self, make, file, prefix, on):
        with torch.device("meta"):
            network = make().requires_grad_(False)
        device = "cpu" if prefix in _ON_HOST else "cuda"
        tensors = {name: _drawn(name, tensor.shape, device) for name, tensor in network.state_dict().items()}
        network.load_state_dict(tensors, assign=True)
        return network.eval().to(device)


def drawn_deployment(name, folder, promoted_blocks=0, **options):
    """Gives `name` in `mixed` on PyTorch, with all in FP16 but the queries and keys of the first `promoted_blocks`.

    `folder` is an empty one for the config and the tokenizer.
    """
    family = SEEDED[name]
    if name in cosyvoice.NAMED:
        config = cosyvoice.write_configs(folder, cosyvoice.NAMED[name])
        write_tokenizer(folder, build_tokenizer(folder / QWEN_FOLDER, family))
        model = DrawnModel(folder, family, config.to_dict(), "drawn", {SPEECH_TOKENIZER_FILE: 0}, name, seeded=True)
        sites = _cosyvoice_sites(config, promoted_blocks)
    else:
        LATENT_CODE[family].seeded.write_description(name, folder)
        config, *layouts = LATENT_CODE[family].converter.read_config(folder)
        shapes = _converted_shapes(layouts)
        model = DrawnModel(folder, family, asdict(config), "drawn", {}, name, seeded=True, shapes=shapes)
        sites = _latent_sites(model)
    gpu = torch.cuda.get_device_name()
    manifest = Manifest("torch", "mixed", "drawn", 0, {}, gpu, None, {}, {}, True, "", fp16_sites=[*sites, CACHE_SITE])
    return Deployment(model, folder, manifest, RunOptions(**options))


def with_estimator_plan(deployment, precision):
    """Gives a CosyVoice deployment whose estimator is a plan of the installed `tensorrt`, with unset weights."""
    config = Config.from_dict(deployment.model.config).flow
    with torch.device("meta"):
        layouts = estimator_weights(networks.estimator(config).state_dict(), precision)
    network = TensorRTNetwork("tensorrt", {name: torch.empty_like(x, device="cpu") for name, x in layouts.items()})
    define_estimator(network, config, precision)
    network.build(deployment.engines / "estimator.plan", estimator_profiles(config, precision), None)
    plan = {"files": {"estimator.plan": 0}, "libraries": {"tensorrt": ""}, "fp16_sites": sorted(precision.fp16_sites)}
    return replace(deployment, manifest=replace(deployment.manifest, backend="tensorrt", **plan))


def _cosyvoice_sites(config, promoted_blocks):
    promoted = range(min(promoted_blocks, config.flow.depth))
    flow = Precision.mixed(config.flow.depth).promoted(site("qk", layer) for layer in promoted)
    flow = flow.lowered(site("split", layer) for layer in promoted)
    linears = ("qkv", "out", "up", "down")
    llm = [linear_site("llm", layer, name) for layer in range(config.llm.layers) for name in linears]
    with torch.device("meta"):
        vocoder = [part for part, _, _ in rounded_parts(networks.hift(config.vocoder))]
    return [*flow.fp16_sites, *llm, *vocoder]


def _converted_shapes(layouts):
    return {
        ours: rule(*(torch.empty(layout.shapes[name], device="meta") for name in published)).shape
        for layout in layouts
        for ours, (rule, published) in layout._rules.items()
    }


def _latent_sites(model):
    sites = []
    latent_model = LATENT_CODE[model.family].model_class(
        model, torch.device("cuda"), make_linear=lambda site, weight, bias: sites.append(site) or Linear(weight, bias)
    )
    for name in latent_model.NETWORKS:
        latent_model.in_torch(name)
    return sites
