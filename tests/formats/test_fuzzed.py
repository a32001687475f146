"""Whatever is done to a file, the answer is a result or a message."""

import contextlib
import json
import os
import random
import re
from pathlib import Path

import pytest

import planner
from tests.support.samples import DTR_LOG

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROUNDS = 4 * int(os.environ.get("PLANNER_EXAMPLES", "100"))
TOKEN = re.compile(rb'"[^"]*"|-?\d+|\w+|\s+|.', re.DOTALL)
NUMBERS = [0, 1, -1, 2, 3, 5, 2**31, 2**60, 2**62, -(2**62), 2**63 - 1, -(2**63), 2**64, 1.5, 1e308]
ODDITIES = [b"null", b"true", b"[]", b"{}", b'""', b'"\\ud800"', b"\xff", b"\0", b"9" * 5000, b'"']
SAMPLES = {
    "json": (FIXTURES / "version1.trace.json").read_bytes(),
    "spans": json.dumps(
        {
            "format": "planner-trace",
            "version": 1,
            "buffers": [
                {"id": "a", "size": 5, "start": 0, "end": 2, "alignment": 2, "keep": True},
                {"id": "v", "view_of": "a", "start": 1, "end": 3},
                {"id": "e", "size": 3, "external": True, "start": 1},
                {"id": "b", "size": 3, "start": 1, "end": 5, "offset": 8},
            ],
        }
    ).encode(),
    "csv": b"id,lower,upper,size,offset,alignment\na,0,2,4,,1\nb,1,3,3,8,2\nc,2,4,2,,4\n",
    "log": DTR_LOG.encode(),
}


def mutate(data, rng):
    tokens = TOKEN.findall(data)
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.choice([i for i, token in enumerate(tokens) if len(token) > 1 or token.isalnum()])
        if rng.random() < 0.2:
            tokens[rng.randrange(len(tokens))] = rng.choice([*ODDITIES, b""])
        elif tokens[at].strip(b'"-').isdigit():
            tokens[at] = re.sub(rb"-?\d+", str(rng.choice(NUMBERS)).encode(), tokens[at])
        else:
            tokens[at] = rng.choice([t for t in tokens if t[:1] == tokens[at][:1]] + ODDITIES[:5])
    return b"".join(tokens)


@pytest.mark.parametrize("name", SAMPLES)
def test_readers(tmp_path, name):
    rng, loaded = random.Random(name), 0
    for _ in range(ROUNDS):
        (tmp_path / "t").write_bytes(mutate(SAMPLES[name], rng))
        try:
            trace = planner.load(tmp_path / "t")
        except planner.InputError:
            continue
        loaded += 1
        [report] = planner.evaluate(trace, replay="host", jobs=1).traces
        assert report.ok, (tmp_path / "t").read_text()
    assert 0 < loaded < ROUNDS


def test_the_verifier_and_replay(tmp_path):
    trace, rng, valid = planner.load(FIXTURES / "version1.trace.json"), random.Random(0), 0
    for _ in range(4 * ROUNDS):
        (tmp_path / "p").write_bytes(mutate((FIXTURES / "version1.plan.json").read_bytes(), rng))
        verified = replayed = False
        with contextlib.suppress(planner.PlannerError):
            verified = bool(planner.verify(trace, planner.load_plan(tmp_path / "p")))
        with contextlib.suppress(planner.PlannerError):
            replayed = planner.replay(trace, planner.load_plan(tmp_path / "p"), "host").ok
        assert replayed or not verified
        valid += verified
    assert 0 < valid < 4 * ROUNDS
