"""Settings and strategies for property tests, which are seeded and quick, or at full size under `make trials`."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.support import FULL

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=2000 if FULL else 30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def cut(whole, data):
    places = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=8)))
    return [whole[start:stop] for start, stop in zip([0, *places], [*places, len(whole)], strict=True)]
