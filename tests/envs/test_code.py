import socket
import subprocess
import sys
import time

import psutil
import pytest

from coppice.envs import sandbox
from coppice.errors import InputError
from coppice.types import Feedback


@pytest.fixture
def code(block):
    if reason := sandbox.why_unavailable():
        pytest.skip(f"needs bubblewrap: {reason}")
    return lambda **keys: block(env_class="code", **keys)


def result_of(game, program):
    [heard] = game.hears(f"<code>{program}</code>")
    return heard.removeprefix("<result>\n").removesuffix("\n</result>")


async def shown(messages, answer):
    return answer in messages[-1]["content"]


def test_code_runs_as_in_a_notebook_and_earns_nothing_itself(code, play):
    with code() as envs:
        game = play(envs)
        assert game.opening.stop_strings == ["</code>"]
        assert (
            result_of(game, "\nimport decimal, hashlib, math, random\nx = random.random()\nprint('set')")
            == "set"
        )
        assert result_of(game, "1 / 0") == "ZeroDivisionError: division by zero"
        assert result_of(game, "x") == result_of(game, "print(x)") != ""
        assert result_of(game, "def").startswith("SyntaxError")
        assert game.hears("58") == []
        assert game.finish() == Feedback(0)


def test_an_evaluation_can_end_the_episode_and_rewards_see_its_result(code, play):
    with code(terminate_on_evaluation=True, reward=f"{__name__}:shown") as envs:
        game = play(envs)
        assert result_of(game, "x = 29") == ""
        assert game.hears("<code>x * 2</code>") == []
        assert game.finish().reward == 1


def test_code_has_none_of_the_users_files_variables_or_network(code, play, tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_TEST_SECRET", "hidden")
    (tmp_path / "mine.txt").write_text("hidden")
    with code() as envs, socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            f"open('{tmp_path}/mine.txt').read()": "FileNotFoundError",
            "import os; os.environ['COPPICE_TEST_SECRET']": "KeyError",
            f"import socket; socket.socket().connect({server.getsockname()})": "PermissionError",
            "import yaml": "ModuleNotFoundError",
        }
        for program, error in attempts.items():
            assert result_of(play(envs), program).startswith(error)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("while True: pass", "took more than 1 s"),
        ("while True: print('more')", "too much output"),
        ("bytearray(2 << 30)", "MemoryError"),
        ("import os; os.fork()", "PermissionError"),
        ("open('notes', 'w')", "Read-only"),
        ("import os; os._exit(0)", "exited"),
    ],
)
def test_the_model_is_told_of_a_limit_and_goes_on(code, play, program, words):
    with code(timeout_seconds=1) as envs:
        game = play(envs)
        told = result_of(game, program)
        assert words in told
        assert len(told) < 4100
        assert result_of(game, "6 * 7") == "42"


@pytest.mark.parametrize("stop", ["kill", "interrupt"])
def test_no_process_outlives_the_run(code, stop):
    script = """
from coppice.config.env import EnvConfig
from coppice.envs import Environments
from coppice.types import Prompt

with Environments({"e": EnvConfig(env_class="code", timeout_seconds=60)}) as envs:
    session = envs.open(Prompt("sums", 0, [], [], None, {}, "e"), 0)
    session.step([{"role": "assistant", "content": "<code>import time; time.sleep(50)</code>"}], "")
    print(flush=True)
    input()
    raise KeyboardInterrupt
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as run:
        run.stdout.readline()
        time.sleep(0.5)
        children = psutil.Process(run.pid).children(recursive=True)
        run.kill() if stop == "kill" else run.communicate(b"\n", timeout=10)
    assert children
    _, alive = psutil.wait_procs(children, timeout=1)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_the_recipe_is_refused_without_a_sandbox(block, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sandbox, "why_unavailable", sandbox.why_unavailable.__wrapped__)
    with pytest.raises(InputError, match="Install bubblewrap"):
        block(env_class="code")
