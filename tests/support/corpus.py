"""Other people's recordings, which are never committed. Tests that need them skip without them."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

import planner

ROOT = Path(__file__).parents[2]
FOLDER = Path(os.environ.get("PLANNER_CORPUS", ROOT.parent / "shared/corpus"))
_INDEX = FOLDER / "expected.json"
EXPECTED = json.loads(_INDEX.read_text()) if _INDEX.exists() else {}
_MISSING = "the corpus is missing; set PLANNER_CORPUS to its folder"


def files(folder):
    """Names such as "dtr/unet.log", for `parametrize`."""
    names = sorted(f"{folder}/{path.name}" for path in (FOLDER / folder).glob("*"))
    return names or [pytest.param(None, marks=pytest.mark.skip(reason=_MISSING))]


def path(name):
    if not (FOLDER / name).exists():
        pytest.skip(_MISSING)
    return FOLDER / name


@cache
def load(name, device=None):
    return planner.load(path(name), device)
