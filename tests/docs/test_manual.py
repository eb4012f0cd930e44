"""Run the manual's `sh` and `python` examples, and check its links.

Each example runs in its own directory, with the sample files that it names. The `SAMPLES` dicts of the modules in
`samples/` define those files. An example that cannot be tested states the reason after its fence's language, as in `sh
untested: needs a GPU`.

Starting an interpreter takes longer than most examples, so an example runs in this process unless it needs its own.
"""

import functools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

from slabcut.app.main import main

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK_PATTERN = re.compile(r"^ *```(?P<language>\w*)(?P<remark>.*)\n(?P<code>(?s:.*?))^ *```$", re.MULTILINE)
INTERPRETERS = {"sh": [shutil.which("bash"), "-euo", "pipefail"], "python": [sys.executable]}
SUBPROCESS_PAGES = ("README.md", "tour.md")
"""The pages whose examples always run in new processes, as a check of the entry points."""
PROCESS_STATE_PATTERN = re.compile(r"\b(logging|export_many)\b")
"""Matches Python code that changes the process's state, or whose workers must start from a script."""
SAMPLES = [
    sample
    for module in Path(__file__).parent.glob("samples/*.py")
    for sample in runpy.run_path(module)["SAMPLES"].items()
]


def iter_examples():
    for page in PAGES:
        text = page.read_text("utf-8")
        for block in CODE_BLOCK_PATTERN.finditer(text):
            if block["language"] in INTERPRETERS and not re.fullmatch(" untested: .+", block["remark"]):
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(block["language"], textwrap.dedent(block["code"]), page, id=f"{page.name}:{line}")


@pytest.fixture(scope="module")
def get_sample_directory(tmp_path_factory):
    """A function that returns a directory populated by a sample's `write` function, which runs only once."""

    @functools.cache
    def create_directory(write):
        write(directory := tmp_path_factory.mktemp("samples"))
        return directory

    return create_directory


def parse_commands(code):
    """Return the arguments of each `slabcut` command in the shell script `code`, or None if it needs a shell."""
    lines = [line for line in code.replace("\\\n", "").splitlines() if line.strip() and not line.startswith("#")]
    unquoted_text = re.sub(r"'[^']*'|\"[^\"$`\\]*\"", "", " ".join(lines))
    if re.fullmatch(r"[\w .,:/=%+-]*", unquoted_text) and all(line.startswith("slabcut ") for line in lines):
        return [shlex.split(line)[1:] for line in lines]
    return None


@pytest.mark.parametrize(("language", "code", "page"), list(iter_examples()))
def test_example_exits_successfully(language, code, page, get_sample_directory, tmp_path, monkeypatch):
    for name, write in SAMPLES:
        if re.search(rf"(?<![\w.]){re.escape(name)}", code):
            shutil.copytree(get_sample_directory(write), tmp_path, dirs_exist_ok=True)
    script = tmp_path / f"example.{language}"
    script.write_text(code, "utf-8", newline="\n")
    monkeypatch.chdir(tmp_path)
    if page.name in SUBPROCESS_PAGES:
        run_in_subprocess(language, script)
    elif language == "python" and not PROCESS_STATE_PATTERN.search(code):
        runpy.run_path(script, run_name="__main__")
    elif language == "sh" and (commands := parse_commands(code)):
        for arguments in commands:
            assert main(arguments) == 0, arguments
    else:
        run_in_subprocess(language, script)


def run_in_subprocess(language, script):
    """Run the file `script` with the interpreter of `language`, and assert that it succeeds."""
    if not INTERPRETERS[language][0]:
        pytest.skip("bash is not installed")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    process = subprocess.run(
        [*INTERPRETERS[language], script.name],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr


def test_sample_names_are_unique():
    assert len(dict(SAMPLES)) == len(SAMPLES)


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return CODE_BLOCK_PATTERN.sub("", page.read_text("utf-8"))


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", read_prose(page))):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in get_anchors(target), f"{file}#{anchor}"
