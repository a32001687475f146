"""The examples in the docs run, and their links lead somewhere.

A `python` block runs, in order within its page. So does each `planner` command in an `sh` block.
A command must succeed, unless its comment says "exits with 1".
One that needs a GPU or the reader's own file is fenced as `py` or `shell` instead.
"""

import re
import shlex

import pytest

from tests.support import cli
from tests.support.corpus import ROOT

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("analysis/*.md")),
    ROOT / "traces/README.md",
]
COMMAND = re.compile(r"^(?:planner |python -m planner[ .])(.*)", re.MULTILINE)


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    for folder in ("traces", "docs"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for line in COMMAND.findall(code.replace("\\\n", " ")):
            command, _, redirected = line.partition(" > ")
            run = cli.run(*shlex.split(command, comments=True))
            assert run.status == int("exits with 1" in line), f"{line}\n{run.stderr}"
            if redirected:
                (tmp_path / redirected.split()[0]).write_text(run.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([\w-]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
