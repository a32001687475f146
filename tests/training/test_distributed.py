"""Two processes on loopback: checkpointing's peak, the plain gradients, and one verdict."""

import os
import subprocess
import sys

import pytest

from tests.stand_in.fixture import python
from tests.support.corpus import ROOT

pytest.importorskip("transformers")

SLOW = ["ddp", "fsdp_under_trainer_with_smoothing"]


@pytest.mark.parametrize(
    "case", ["fsdp", "fsdp_under_trainer", *(pytest.param(c, marks=pytest.mark.slow) for c in SLOW)]
)
def test_two_ranks(case, tmp_path, request):
    command = [sys.executable, "-m", "tests.support.compiled_rank", case, tmp_path / "meeting"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    if "trainer" in case:
        request.getfixturevalue("on_stand_in")  # which skips where there is none
        command[:1] = python(False)
    else:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as errors:
                ranks.append(
                    subprocess.Popen(
                        [*command, str(rank)], cwd=ROOT, env=environment, stderr=errors
                    )
                )
        statuses = [rank.wait(timeout=600) for rank in ranks]
        assert statuses == [0, 0], "\n".join(log.read_text() for log in logs)
    finally:
        for rank in ranks:
            rank.kill()
