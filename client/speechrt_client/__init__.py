"""Clients of a speechrt Triton server. They do not import torch. The names below are the public API."""

from speechrt_client.grpc_client import GrpcClient
from speechrt_client.http_client import HttpClient

__all__ = ["GrpcClient", "HttpClient"]
