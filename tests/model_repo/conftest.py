import pytest

from speechrt_app.loading import deploy
from speechrt_app.triton.addresses import Addresses
from speechrt_app.triton.server import TritonServer
from tests.support import SEEDED


@pytest.fixture(scope="session")
def server():
    """The addresses of a real Triton."""
    with TritonServer(deploy(SEEDED, "torch", "fp32", False, None, 0.5), Addresses.unused()) as running:
        yield running.addresses
