"""The sandbox's isolation, resource limits and cleanup. The tests create every file and server that they use."""

import os
import select
import socket
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

import toy_children
from plainrl import InputError, processes
from plainrl.data import Prompt
from plainrl.rewards import gym
from plainrl.sandbox import UNCONFINED_ENV_VAR, Limits, Sandbox, run_python
from toy_children import has_ended, has_sleep_descendant, wait_until
from utils.rewards import Rewards

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(os.environ.get(UNCONFINED_ENV_VAR) == "1", reason="the sandbox is disabled")


@pytest.fixture(scope="module")
def confined():
    return Sandbox()


@pytest.fixture(scope="module")
def unconfined():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(UNCONFINED_ENV_VAR, "1")
        patch.setenv("PATH", "")
        return Sandbox()


@pytest.fixture(params=["confined", "unconfined"])
def sandbox(request):
    return request.getfixturevalue(request.param)


def is_successful(sandbox, source, **limits):
    return sandbox.call("run_script", source, limits=Limits(**limits)).status == 0


def test_sandbox_hides_files_processes_and_network(confined, unconfined, tmp_path):
    (tmp_path / "private").write_text("text")
    with socket.create_server(("127.0.0.1", 0)) as server:
        programs = [
            f"open({str(tmp_path / 'private')!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w')",
            f"open({__file__!r})",
            f"import os; os.kill({os.getpid()}, 0)",
            f"import socket; socket.create_connection({server.getsockname()}, 5)",
        ]
        assert not any(is_successful(confined, program) for program in programs)
        assert not (tmp_path / "new").exists() and not select.select([server], [], [], 0)[0]
        assert all(is_successful(unconfined, program) for program in programs)


def test_sandbox_hides_environment_variables_but_not_packages(monkeypatch):
    monkeypatch.setenv("SOME_API_TOKEN", "placeholder")
    assert run_python("import os, numpy; print(os.environ.get('SOME_API_TOKEN'), numpy.int64(2))") == "None 2\n"


def test_sandbox_hides_project_files_in_virtual_environment(tmp_path):
    """The virtual environment's root is the project directory, as after `python -m venv .`."""
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    (packages / "installed.py").touch()
    (packages / "editable.pth").write_text(str(tmp_path))
    private_files = [tmp_path / "notes.py", tmp_path / "bin" / "deploy.sh", tmp_path / "lib" / "keys.py"]
    for file in private_files:
        file.touch()
    program = f"import installed, os; print(list(map(os.path.exists, {list(map(str, private_files))})))"
    trainer = f"from plainrl.sandbox import run_python; print(run_python({program!r}))"
    path = {"PYTHONPATH": f"{ROOT}:{sysconfig.get_path('purelib')}"}
    output = subprocess.check_output([tmp_path / "bin" / "python", "-c", trainer], env=os.environ | path, text=True)
    assert output.strip() == "[False, False, False]"


def test_sandbox_enforces_resource_limits(sandbox):
    assert is_successful(sandbox, "bytearray(10**7); print('x' * 1000); open('file', 'w').write('x')")
    assert not is_successful(sandbox, "bytes(2 << 30)")
    assert not is_successful(sandbox, "print('x' * (2 << 20))")
    assert not is_successful(sandbox, "open('file', 'w').write('x' * (2 << 20))")
    assert not is_successful(sandbox, "import time\nwhile time.process_time() < 3: pass", cpu_seconds=1)
    assert not is_successful(sandbox, "import time; time.sleep(5)", wall_seconds=0.1)


def test_sandbox_enforces_limits_across_forked_processes(confined):
    program = "import os, time\nfor _ in range({}): os.fork()\nbuffer = b'x' * {}\ntime.sleep({})"
    assert is_successful(confined, program.format(3, 0, 0.2), processes=8)
    assert not is_successful(confined, program.format(4, 0, 5), processes=8)
    assert not is_successful(confined, program.format(2, 100 << 20, 10), memory_bytes=200 << 20)


PRINT_STATE = """
import builtins, os, resource
print(os.listdir(), os.stat(".").st_mode, len(builtins.__dict__), os.nice(0), os.sched_getscheduler(0))
print(resource.getrlimit(resource.RLIMIT_NOFILE), os.listdir("/dev/shm"))
os.kill(-1, 0)
"""


@pytest.mark.parametrize(
    "state_change",
    [
        "open('numpy.py', 'w')",
        "open('/dev/shm/file', 'w')",
        "os.chmod('.', 0)",
        "import builtins; builtins.left = 1",
        "import time\nif not os.fork(): os.setsid(); time.sleep(60)",
        "import resource; resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (9, 9))",
        "os.setpriority(os.PRIO_PROCESS, os.getppid(), 19)",
        "os.sched_setscheduler(os.getppid(), os.SCHED_IDLE, os.sched_param(0))",
        "for number in (19, 9, 2): os.kill(os.getppid(), number)",
    ],
)
def test_sandbox_leaks_no_state_between_jobs(state_change, confined):
    before = confined.call("run_script", PRINT_STATE, True)
    assert before.output.startswith("[] ") and "ProcessLookupError" in before.output  # no other process is visible
    assert "Error" not in confined.call("run_script", f"import os\n{state_change}", True).output
    assert confined.call("run_script", PRINT_STATE, True) == before


def test_sandbox_denies_ptrace_of_worker(confined):
    assert confined.call("run_script", "import ctypes; print(ctypes.CDLL(None).ptrace(16, 1, 0, 0))").output == "-1\n"


def test_run_python_includes_stderr_and_truncates_output():
    first, *_, last = run_python("print(1)\n1 / 0").splitlines()
    assert (first, last) == ("1", "ZeroDivisionError: division by zero")
    assert run_python("print('x' * 10**6)") == "x" * 2**16
    assert run_python("print(1)\nwhile True: pass", Limits(wall_seconds=3)).startswith("1\n\nThe program passed a")


@pytest.mark.parametrize("line", ["value = 1 / 0", "value = (1 +* 2)"])
def test_run_python_traceback_quotes_only_the_program(line, sandbox):
    output = run_python(f"import os\n{line}", sandbox=sandbox)
    assert output.count("File ") == 1 and 'File "<program>", line 2' in output and f"    {line}\n" in output


@pytest.mark.parametrize("unconfined_value", ["", "1"])
def test_sandbox_processes_exit_when_trainer_is_killed(unconfined_value, monkeypatch, tmp_path):
    monkeypatch.setenv(UNCONFINED_ENV_VAR, unconfined_value)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = f"import subprocess; subprocess.run(['sleep', '600'], start_new_session={not unconfined_value})"
    trainer = processes.spawn(toy_children.run_in_sandbox, program)
    wait_until(lambda: has_sleep_descendant(trainer.pid))
    pids = [process.pid for process in processes.list_descendants(trainer.pid)]
    os.kill(trainer.pid, 9)
    wait_until(lambda: all(map(has_ended, pids)))
    trainer.stop()


def test_sandbox_leaves_no_zombies_when_trainer_is_subreaper():
    programs = ["", "open('file', 'w')", "import os, time\nif os.fork() == 0: time.sleep(60)"]
    child = processes.spawn(toy_children.count_children_as_subreaper, programs)
    assert child.receive() == 0
    child.stop()


@pytest.mark.parametrize("script, reason", [(None, "not installed"), ("echo no namespaces >&2", "no namespaces")])
def test_sandbox_raises_without_working_bubblewrap(script, reason, tmp_path, monkeypatch):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=f"{reason}.*apt install bubblewrap.*{UNCONFINED_ENV_VAR}=1"):
        Sandbox()


def create_gym_prompt(name):
    [entry] = pytest.importorskip("reasoning_gym").create_dataset(name, size=1, seed=0)
    row = {"prompt": entry["question"], "answer": entry["answer"], "entry": entry}
    return Prompt([], row | {"gym_task": {"name": name, "config": {}}}, name)


def test_task_reward_runs_gym_verifiers_in_sandbox(tmp_path, monkeypatch):
    monkeypatch.setattr(gym, "MAX_WORKERS", 1)
    monkeypatch.setattr(gym, "LIMITS", Limits(cpu_seconds=1))
    spiral, primes = map(create_gym_prompt, ["spiral_matrix", "prime_factorization"])
    rewards = Rewards(["task"], [], [spiral, primes])

    def score_replies(prompts, replies):
        return [score.total for score in rewards(prompts, replies, [[]] * len(replies))]

    correct_answer = spiral.row["answer"]
    expected = {
        "exit()": 0,
        "print(1.0) or __import__('os')._exit(0)": 0,
        "list(x for x in iter(int, 1) if x)": 0,
        f"open({str(tmp_path / 'new')!r}, 'w')": 0,
        "setattr(type(self), 'score_answer', lambda *_: 1.0)": 0,
        "wrong": 0,
        str(correct_answer.split()): 0.1,  # partial credit, for which the verifier evaluates the list
        f" {correct_answer} ": 1,
    }
    assert score_replies([spiral] * len(expected), [f"<answer>{text}</answer>" for text in expected]) == [
        *expected.values()
    ]
    assert not (tmp_path / "new").exists()
    correct_answer = primes.row["answer"]
    replies = [
        f"<answer>{correct_answer}</answer>",
        correct_answer,
        f"<answer>{correct_answer}</answer><answer>this one raises</answer>",
    ]
    assert score_replies([primes] * 3, replies) == [1, 0, 0]
