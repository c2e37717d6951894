"""One module per command. Each has `add_flags` and `run`, and its docstring is the command's `--help` text."""
