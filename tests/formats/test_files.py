import gzip
import os
import threading
import tracemalloc

import pytest

import planner
from planner import InputError
from planner.formats import files, outputs, trace_file
from tests.support.traces import MiB, tiny


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda data: data[:-30], "cut off"), (lambda data: data[:20] + data[25:], "damaged")],
)
def test_bad_gzip(tmp_path, damage, message):
    (tmp_path / "t.gz").write_bytes(damage(gzip.compress(trace_file.encode(tiny()))))
    with pytest.raises(InputError, match=f"the gzip data is {message}"):
        planner.load(tmp_path / "t.gz")


def test_a_file_that_expands_hugely_is_refused_early(tmp_path):
    filler = gzip.compress(b" " * 16 * MiB)
    (tmp_path / "t.gz").write_bytes(gzip.compress(b'{"format": "planner-trace",') + filler * 600)
    tracemalloc.start()
    with pytest.raises(InputError, match="expands more than 400-fold"):
        planner.load(tmp_path / "t.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * MiB


def test_a_file_above_the_limit_is_not_read(tmp_path):
    with (tmp_path / "big").open("wb") as sparse:
        sparse.truncate(files.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match=r"larger than the limit of 16\.00 GiB"):
        planner.load(tmp_path / "big")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match="gone: no such file"):
        planner.load(tmp_path / "gone")
    with pytest.raises(InputError, match="is a directory"):
        planner.load(tmp_path)


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[trace_file.encode(tiny())]).start()
    assert planner.load(pipe).digest == tiny().digest


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), outputs.writing_whole(path) as stream:
        stream.write(b"half of the new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
