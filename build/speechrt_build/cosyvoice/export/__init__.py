"""CosyVoice's networks as ONNX files, TensorRT plans and a TensorRT-LLM engine."""
