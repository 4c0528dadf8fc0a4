"""Runs the README and the tutorials as they are written, but with a tiny model and for two steps."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from coppice.config.reference import documented_keys
from tests.runs import ROOT, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SET_UP = ("python3 bootstrap.py pytest", "source .venv/bin/activate")  # what brought this test here


@pytest.mark.parametrize(
    ("page", "commands"), [("README.md", 6), ("docs/tutorial.md", 12), ("docs/trl.md", 1)]
)
def test_a_page_works_when_followed(workdir, tiny_model, command, page, commands):
    Path(MODEL).parent.mkdir()
    Path(MODEL).symlink_to(tiny_model)
    write_rows("questions.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(40)])
    done = 0
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        if named := re.match(r"# (\w+\.\w+)\n", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, {})
            done += 1
        else:
            lines = [line for line in text.replace("\\\n", "").splitlines() if not line.startswith(SET_UP)]
            for line in lines:
                follow(shlex.split(line.removeprefix("python3 bootstrap.py "), comments=True), command)
            done += len(lines)
    assert done >= commands


def follow(words, command):
    program, *arguments = words
    if program == "python":
        runpy.run_path(*arguments, run_name="__main__")
        return
    if arguments[0] == "run":
        arguments.append(f"{'sft' if arguments[1] == 'sft.yaml' else 'grpo'}.max_num_steps=2")
    status, _, err = command(*arguments)
    assert (program, status) == ("coppice", 0), err


def test_the_keys_offered_for_trls_settings_exist():
    known = [key for key, _ in documented_keys()]
    page = (ROOT / "docs" / "trl.md").read_text().replace("kwargs.lr", "kwargs")
    named = re.findall(r"`((?!env|data)\w+\.[\w.]+)", page)
    assert [key for key in named if not any(f"{each}.".startswith(f"{key}.") for each in known)] == []


def test_the_readmes_links_lead_somewhere():
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []
