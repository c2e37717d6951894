"""Test double of `trtllm-build`. Its engine is the checkpoint's weights."""

import argparse
import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

LIMITS = ["max_batch_size", "max_input_len", "max_seq_len", "max_num_tokens", "opt_num_tokens"]


def write_engine(checkpoint, folder, limits):
    config = json.loads((checkpoint / "config.json").read_text())
    assert limits["max_seq_len"] <= config["max_position_embeddings"]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"pretrained_config": config, "build_config": limits}))
    shutil.copy(checkpoint / "rank0.safetensors", folder / "rank0.engine")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("checkpoint_dir", "output_dir", "output_timing_cache", "model_cls_file"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--model_cls_name", required=True)
    for name in LIMITS:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("remove_input_padding", "use_fp8_context_fmha", "use_paged_context_fmha"):
        parser.add_argument(f"--{name}", choices=["enable", "disable"])
    parser.add_argument("--kv_cache_type", choices=["paged", "continuous", "disabled"])
    parser.add_argument("--gpt_attention_plugin", choices=["auto", "float16", "bfloat16", "float32", "disable"])
    parser.add_argument("--log_level", choices=["error", "warning", "info"])
    args = parser.parse_args()
    args.output_timing_cache.touch()
    model_class = runpy.run_path(args.model_cls_file)[args.model_cls_name]
    config = SimpleNamespace(**json.loads((args.checkpoint_dir / "config.json").read_text()))
    model_class(config).load(args.checkpoint_dir / "rank0.safetensors")
    write_engine(args.checkpoint_dir, args.output_dir, {name: getattr(args, name) for name in LIMITS})
    assert (args.kv_cache_type, args.remove_input_padding) == ("paged", "enable"), "no in-flight batching"
    assert args.use_paged_context_fmha == "enable", "no block reuse"
