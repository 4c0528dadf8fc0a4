import subprocess
import sys
import time

import psutil
import pytest

from coppice.config.env import EnvConfig
from coppice.envs import Environments

REWARDS = """
import os, pathlib, signal, subprocess, sys

def with_alarm(response):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # raises anywhere but on a main thread
    print("chatter")
    return 1

def run(response):
    return eval(response)
"""


@pytest.fixture
def rewards(tmp_path):
    path = tmp_path / "rewards.py"
    path.write_text(REWARDS)
    return path


def is_gone(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.1)
    return False


def test_r2_more_power_towers_than_workers_do_not_keep_a_right_answer_from_scoring(ask):
    with Environments({"e": EnvConfig(num_workers=2, timeout_seconds=1.5)}) as envs:
        towers = [ask(envs, r"\boxed{9^{9^{9^{9}}}}") for _ in range(3)]
        assert ask(envs, r"\boxed{58}").result(60).reward == 1
        for tower in towers:
            assert tower.result().reward is None
            assert "reward math, row 3 of sums: was stopped after 1.5 s" in tower.result().failure


def test_a_named_function_may_use_signals_and_print(ask, rewards, capfd):
    with Environments({"e": EnvConfig(reward=f"{rewards}:with_alarm")}) as envs:
        assert ask(envs, "").result().parts == {"with_alarm": 1}
    assert "chatter" in capfd.readouterr().out


def test_one_worker_without_torch_serves_while_it_keeps_up(ask, rewards):
    with Environments({"e": EnvConfig(reward=["math", f"{rewards}:run"])}) as envs:
        assert ask(envs, "'torch' in sys.modules").result().parts == {"math": 0, "run": 0}
        assert len({ask(envs, "os.getpid()").result().reward for _ in range(20)}) == 1


def test_a_worker_that_dies_is_replaced_by_one_with_the_same_code(ask, rewards):
    with Environments({"e": EnvConfig(reward=f"{rewards}:run")}) as envs:
        rewards.write_text("def run(response): return -1")  # the next worker scores as the first did
        assert "exit status 7" in ask(envs, "os._exit(7)").result().failure
        assert "raised ZeroDivisionError at rewards.py:" in ask(envs, "1 / 0").result().failure
        assert ask(envs, "2").result().reward == 2


def test_a_call_whose_worker_is_killed_is_made_again(ask, rewards, tmp_path):
    once = f"(mark := pathlib.Path('{tmp_path}/once')).exists() or mark.touch() or os.kill(os.getpid(), 9)"
    with Environments({"e": EnvConfig(reward=f"{rewards}:run")}) as envs:
        assert ask(envs, once).result().reward == 1
        assert "exit status -9" in ask(envs, "os.kill(os.getpid(), 9)").result().failure


def test_a_function_that_a_worker_cannot_import_fails_every_reply(ask, rewards):
    envs = Environments({"e": EnvConfig(reward=f"{rewards}:run")})
    rewards.unlink()
    with envs:
        assert all("no file" in ask(envs, "1").result().failure for _ in range(3))


def test_an_error_in_the_run_ends_the_workers_and_their_children(ask, rewards):
    with pytest.raises(KeyboardInterrupt), Environments({"e": EnvConfig(reward=f"{rewards}:run")}) as envs:
        replies = ["os.getpid()", "subprocess.Popen(['sleep', '30']).pid"]
        pids = [int(ask(envs, reply).result().reward) for reply in replies]
        ask(envs, "9**9**9")
        raise KeyboardInterrupt
    assert all(map(is_gone, pids))


def test_an_unguarded_script_runs_once_and_a_busy_worker_does_not_outlive_its_kill(rewards, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
from coppice.config.env import EnvConfig
from coppice.envs import Environments
from coppice.types import Prompt

print("started", flush=True)
with Environments({{"e": EnvConfig(reward="{rewards}:run", timeout_seconds=3)}}) as envs:
    reply = {{"role": "assistant", "content": "print(os.getpid(), flush=True) or 9**9**9"}}
    envs.open(Prompt("sums", 0, [], [], None, {{}}, "e"), 0).finish([reply]).result()
""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "started\n"
        worker = int(run.stdout.readline())
        run.kill()
    assert is_gone(worker)
