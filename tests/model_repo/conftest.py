import pytest

from speechrt_app.loading import LoadOptions, deploy
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.server import TritonServer
from speechrt_triton.limits import Limits
from tests.support import FEW_STEPS, SEEDED


@pytest.fixture(scope="session")
def server():
    """The addresses of a real Triton."""
    deployment = deploy(LoadOptions(SEEDED, backend="torch", precision="fp32", cache_gib=0.5, steps=FEW_STEPS))
    with Addresses.reserved() as addresses, TritonServer(deployment, addresses, limits=Limits(min_pace=0)) as running:
        yield running.addresses
