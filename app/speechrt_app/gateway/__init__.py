"""The HTTP and WebSocket API that applications call. It is a gRPC client of Triton."""
