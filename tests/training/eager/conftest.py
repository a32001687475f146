import gc

import pytest


@pytest.fixture(autouse=True)
def only_this_tests_objects():
    """`optimize` searches all objects for tensors, and imports have made a million of them."""
    gc.freeze()
    yield
    gc.unfreeze()
