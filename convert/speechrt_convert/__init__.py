"""Published checkpoints to the format that the runtime loads. Internal: use `speechrt convert`."""
