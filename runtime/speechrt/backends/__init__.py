"""The backends that execute networks (ONNX Runtime, TensorRT and CUDA graphs), and the choice of device."""
