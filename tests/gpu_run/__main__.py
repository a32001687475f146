"""Runs all that needs a GPU, in parts, with no network, and keeps the results in one archive.

The archive is brought up to date while a part runs, so an interrupted one loses nothing. Under
`python -m tests.stand_in --dry`, the parts run on the stand-in.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from tests.gpu_run.parts import parts
from tests.stand_in import runtime
from tests.stand_in.fixture import REAL_GPU, python

PART_SECONDS = 460  # with the time to stop it, under eight minutes
STOPPING_SECONDS = 10
SAVE_EVERY_SECONDS = 5


def save(folder, archive):
    unfinished = shutil.make_archive(f"{archive}.part", "zip", folder)
    Path(unfinished).replace(archive)


def run_part(name, command, folder, archive, seconds):
    """Says how it ended. Its output is shown as it comes, and kept in a log."""
    log, began = folder / f"{name}.log", time.monotonic()
    with log.open("w") as output, log.open(errors="replace") as shown:
        process = subprocess.Popen(
            command, cwd=runtime.ROOT, stdout=output, stderr=output, process_group=0
        )
        try:
            while process.poll() is None and (left := began + seconds - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(left, SAVE_EVERY_SECONDS))
                print(shown.read(), end="", flush=True)
                save(folder, archive)
        finally:
            endings = {0: "passed", None: "was stopped"}
            ending = endings.get(process.poll(), f"failed with status {process.returncode}")
            stop(process)
            line = f"{name} {ending} after {time.monotonic() - began:.0f} s"
            with (folder / "summary.txt").open("a") as summary:
                print(line, file=summary)
            print(shown.read() + line, flush=True)
            save(folder, archive)
    return ending


def stop(process):
    """An interrupt comes first, so that pytest reports and the race ends its own processes."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOPPING_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def describe_machine(on_gpu):
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    device = subprocess.check_output(query, text=True).strip() if on_gpu else "The stand-in"
    packages = (f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    return f"{device}; Python {platform.python_version()}, {', '.join(packages)}"


def main():
    on_gpu = not runtime.is_loaded()
    names = list(parts(Path(), on_gpu=on_gpu, tiny=False))
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_run", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(names)}")
    default = Path(f"build/{'gpu' if on_gpu else 'stand-in'}-results.zip")
    parser.add_argument("--archive", type=Path, default=default, help="added to, if it exists")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try the parts out")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(names)}")
    if on_gpu and not shutil.which("nvidia-smi"):
        parser.error(
            "there is no NVIDIA driver; to try the parts without one, run make gpu-stand-in"
        )

    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO", PYTHONUNBUFFERED="1")
    if on_gpu:
        os.environ[REAL_GPU] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    archive = options.archive.resolve()
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder, endings = Path(name), set()
        if archive.exists():
            shutil.unpack_archive(archive, folder, "zip")
        with (folder / "summary.txt").open("a") as summary:
            print(describe_machine(on_gpu), file=summary)
        arguments = parts(folder, on_gpu=on_gpu, tiny=options.tiny)
        for part in options.parts or names:
            # pytest starts the stand-in itself, for each test.
            start = [sys.executable] if "pytest" in arguments[part] else python(dry=True)
            endings.add(run_part(part, [*start, *arguments[part]], folder, archive, PART_SECONDS))
    print(f"The results are in {archive}")
    sys.exit(endings != {"passed"})


if __name__ == "__main__":
    main()
