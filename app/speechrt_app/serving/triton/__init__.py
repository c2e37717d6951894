"""Starting and stopping Triton Inference Server."""
