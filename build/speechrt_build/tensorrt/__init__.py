"""Network definitions and plans for TensorRT, TensorRT-RTX and TensorRT-LLM."""
