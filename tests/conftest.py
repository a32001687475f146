import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from planner.strategies import registry

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("PLANNER_EXAMPLES", "100")),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from planner.execution.gpu import why_no_gpu

        if reason := why_no_gpu():
            if os.environ.get("PLANNER_REQUIRE_GPU"):
                pytest.fail(reason)
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def forget_registered_strategies():
    yield
    registry._registered.clear()


@pytest.fixture(autouse=True)
def forget_fake_gpus():
    """transformers remembers what it has learnt about the machine."""
    yield
    for name, question in vars(sys.modules.get("transformers.utils.import_utils", os)).items():
        if hasattr(question, "cache_clear") and any(w in name for w in ("cuda", "f32", "gpu")):
            question.cache_clear()
