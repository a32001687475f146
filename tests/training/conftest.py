import pytest


@pytest.fixture(autouse=True)
def fresh_compiler():
    pytest.importorskip("torch").compiler.reset()
