"""Each C++ program here checks one data structure against a naive version, on seeded inputs."""

import subprocess
from pathlib import Path

import pytest

from tests.support.corpus import ROOT

PROGRAMS = sorted(Path(__file__).parent.glob("*.cpp"))


@pytest.mark.parametrize("source", PROGRAMS, ids=lambda path: path.stem)
def test_it_agrees_with_a_naive_version(source, tmp_path):
    program = tmp_path / source.stem
    flags = ["-std=c++20", "-Og", "-D_GLIBCXX_ASSERTIONS", f"-I{ROOT / '_ext'}"]
    subprocess.run(["c++", *flags, source, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
