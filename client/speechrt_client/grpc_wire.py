"""Triton's gRPC messages, for callers that keep a channel of their own."""

from __future__ import annotations

from typing import Any

from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from speechrt_client.contract import Tensors

CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Triton is back after a restart, and by default the next try might be minutes away.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


def infer_request(model: str, request_id: str, tensors: Tensors) -> Any:
    """One that has an id is told when it ends."""
    message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    message.parameters["triton_enable_empty_final_response"].bool_param = bool(request_id)
    for name, tensor in tensors.items():
        message.inputs.add(name=name, datatype=np_to_triton_dtype(tensor.dtype), shape=tensor.shape)
        is_text = tensor.dtype == object
        message.raw_input_contents.append(serialize_byte_tensor(tensor).item() if is_text else tensor.tobytes())
    return message
