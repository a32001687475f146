"""The main job runs from each kind of install, in a clean environment outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.corpus import ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd, check=True):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder, cwd=folder)
    run(sys.executable, "-m", "build", cwd=folder)  # an sdist, and then a wheel from the sdist
    return folder


@pytest.mark.parametrize("source", ["dist/*.whl", "dist/*.tar.gz", "git"])
def test_the_main_job_runs(clone, tmp_path, source):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/planner"
    target = f"git+file://{clone}" if source == "git" else next(clone.glob(source))
    run(python, "-m", "pip", "install", target, cwd=tmp_path)
    trace = shutil.copy(ROOT / "traces/alexnet-train.json", tmp_path)

    # In the clone, Python finds the source folder first, and it holds no binaries.
    for folder in (tmp_path, clone):
        report = json.loads(
            run(python, "-m", "planner.compare", trace, "--json", cwd=folder).stdout
        )
        assert report["traces"][0]["replay"]["ok"]
    run(command, "compare", trace, "--html", "report.html", cwd=tmp_path)
    assert "Plotly" in (tmp_path / "report.html").read_text()
    assert "remat" in run(command, "strategies", cwd=tmp_path).stdout

    [package] = tmp_path.glob("env/lib/*/site-packages/planner")
    shipped = ["py.typed", "schemas/plan.schema.json", "execution/replay/kernels/replay.cu"]
    assert [name for name in shipped if not (package / name).exists()] == []
    missing = run(python, "-c", "import planner; planner.Tape()", cwd=tmp_path, check=False)
    assert "pip install '.[torch]'" in missing.stderr


@pytest.mark.parametrize("source", ["dist/*.whl", "git"])
def test_fit_and_the_html_report_run(clone, tmp_path, source):
    """The heavy libraries are borrowed from this environment, and the package is not."""
    target = f"git+file://{clone}" if source == "git" else next(clone.glob(source))
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        "site",
        target,
        cwd=tmp_path,
    )
    python = "env", f"PYTHONPATH={tmp_path / 'site'}", sys.executable
    where = run(*python, "-c", "import planner; print(planner.__file__)", cwd=tmp_path).stdout
    assert where.startswith(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 2}')
    fit = "fit", "config.json", "--gpu", "t4", "--precision", "fp16", "--html", "fit.html"
    assert "Yes, it fits" in run(*python, "-m", "planner", *fit, cwd=tmp_path).stdout
    assert "Plotly" in (tmp_path / "fit.html").read_text()
