from functools import cache

import pytest


@pytest.fixture(scope="session")
def record():
    pytest.importorskip("torch")
    from tests.support import steps

    return cache(steps.record)
