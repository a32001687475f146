"""Whatever becomes of a part, the archive has what it wrote."""

import sys
import zipfile

import pytest

from tests.gpu_run.__main__ import run_part


@pytest.mark.parametrize(
    ("then", "seconds", "ending"),
    [
        ("pass", 60, "passed"),
        ("exit(3)", 60, "failed with status 3"),
        ("import time; time.sleep(60)", 2, "was stopped"),
    ],
)
def test_the_archive_has_a_parts_output_files_and_ending(tmp_path, then, seconds, ending):
    (folder := tmp_path / "results").mkdir()
    code = f"print('begun', flush=True); open({str(folder / 'made')!r}, 'w').close(); {then}"
    assert (
        run_part("one", [sys.executable, "-c", code], folder, tmp_path / "a.zip", seconds) == ending
    )
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert sorted(archive.namelist()) == ["made", "one.log", "summary.txt"]
        assert archive.read("one.log").startswith(b"begun")
        assert f"one {ending} after" in archive.read("summary.txt").decode()
