import inspect
import os
import sys
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

from planner.strategies import registry
from tests.stand_in.fixture import on_stand_in, uses_real_gpu, with_filters  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("PLANNER_EXAMPLES", "100")),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on_stand_in" in item.fixturenames:
            item.add_marker("cuda")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The whole of a test that is marked `cuda` runs in a fresh process with a device."""
    marker = pyfuncitem.get_closest_marker("cuda")
    if not marker or "on_stand_in" in pyfuncitem.fixturenames:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    call = pyfuncitem._request.getfixturevalue("on_stand_in")
    filters = [text for mark in pyfuncitem.iter_markers("filterwarnings") for text in mark.args]
    call(with_filters, filters, partial(pyfuncitem.obj, **arguments), **marker.kwargs)
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from planner.execution.gpu import why_no_gpu

        if reason := why_no_gpu():
            if uses_real_gpu():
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
