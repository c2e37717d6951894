"""What `speechrt serve` runs around Triton: supervision, guarded ports, metrics and the log."""
