"""Episodes in subprocesses: concurrency, timeouts, environment variables and cleanup."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import transformers

from plainrl import InputError, processes
from plainrl.data import ChatFormat
from plainrl.environments import Environment, step_adapter
from toy_children import has_ended, has_sleep_descendant, wait_until
from toy_environments import send_actions
from utils.episodes import Task

ROOT = Path(__file__).parents[3]
ECHO = """
class Echo:
    def reset(self, seed):
        return "a", {}

    def step(self, action):
        return str(eval(action)), 0, False, False, {}
"""


def start_episodes(name, count, tool_timeout=60, variables=()):
    spec = str(name) if ".py" in str(name) else f"{ROOT}/tests/toy_environments.py:{name}"
    chat_format = ChatFormat(transformers.PreTrainedTokenizerFast.from_pretrained(ROOT / "examples/lab/model"))
    env = Environment(spec, chat_format, [], None, max_prompt_tokens=100, tool_timeout=60, variable_names=variables)
    env.reset(dict.fromkeys(range(count), Task(0)))
    env.backend.timeout = tool_timeout
    return env


def start_echo_environment(directory, imports="import os", **settings):
    (directory / "echo.py").write_text(imports + ECHO)
    env = start_episodes(directory / "echo.py", 1, **settings)
    return lambda expression: send_actions(env, {0: expression})[0]


@pytest.mark.parametrize("action", ["here", "in a child"])
def test_timeout_excludes_waiting_for_a_core(action):
    """The 30 episodes share one core, and together need five times the timeout in CPU time."""
    env = start_episodes("Busy", 30, tool_timeout=0.3)
    for process in psutil.Process(env.backend.host.pid).children():
        if hasattr(process, "cpu_affinity"):
            process.cpu_affinity(process.cpu_affinity()[:1])
    assert [result.error for result in send_actions(env, dict.fromkeys(range(30), action))] == [None] * 30


def test_sleeping_tools_overlap_and_only_hung_one_times_out(tmp_path):
    env = start_episodes("Meeting", 12, tool_timeout=2)
    *finished, hung = send_actions(env, dict.fromkeys(range(11), f"{tmp_path}\n12") | {11: f"{tmp_path}\n13"})
    assert not any(result.error for result in finished) and max(result.reward for result in finished) == 12
    assert "--tool-timeout" in hung.error


def test_environment_inherits_only_basic_and_named_variables(tmp_path, monkeypatch):
    for name in ("SOME_API_TOKEN", "PYTHON_INDEX_PASSWORD", "NAMED"):
        monkeypatch.setenv(name, "made-up")
    evaluate = start_echo_environment(tmp_path, variables=("NAMED",))
    assert evaluate("[name for name in os.environ if os.environ[name] == 'made-up']").observation == "['NAMED']"
    assert evaluate("os.environ['PATH']").observation == os.environ["PATH"]
    with pytest.raises(InputError, match="KEY is not set") as error:
        start_echo_environment(tmp_path, variables=("KEY=made-up",))
    assert "made-up" not in str(error.value)


def test_tool_runs_python_in_sandbox(tmp_path):
    evaluate = start_echo_environment(tmp_path, "from plainrl.sandbox import run_python")
    assert evaluate("run_python('print(6 * 7)')").observation == "42\n"


@pytest.mark.parametrize("observation", [None, 7, [], ["a"], {"role": "tool", "content": "a"}, [{"role": "tool"}]])
@pytest.mark.parametrize("allow_row", [False, True])
def test_normalize_observation_rejects_invalid_types(observation, allow_row):
    with pytest.raises(TypeError, match="must be text, or a list of messages"):
        step_adapter.normalize_observation(observation, allow_row)


def test_environment_reports_reason_for_failed_start(tmp_path):
    with pytest.raises(InputError, match=r"failed to start: ModuleNotFoundError.* at echo\.py, line 1"):
        start_echo_environment(tmp_path, "import absent_module")
    with pytest.raises(InputError, match="failed to start: its process crashed"):
        start_echo_environment(tmp_path, "import os; os._exit(1)")


def run_episodes_then_hang(parent, directory):
    env = start_episodes("Spawning", 2)
    send_actions(env, dict.fromkeys(range(2), str(directory)))
    env.close()
    parent.send(len(psutil.Process(env.backend.host.pid).children(recursive=True)))
    start_echo_environment(directory)(f"os.system('(setsid sleep 600 &); touch {directory}/orphaned') or 9**9**9**9")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has PR_SET_CHILD_SUBREAPER")
def test_episodes_leave_no_zombies_and_exit_when_trainer_is_killed(tmp_path):
    child = processes.spawn(run_episodes_then_hang, tmp_path)
    assert child.receive() == 0
    wait_until(lambda: (tmp_path / "orphaned").exists() and has_sleep_descendant(child.pid))
    pids = [process.pid for process in processes.list_descendants(child.pid)]
    os.kill(child.pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, pids)))
    child.stop()


@pytest.mark.parametrize("module", ["os", "numpy", "torch", "pandas"])
def test_host_forks_without_threads(module, tmp_path, capfd):
    source = f"import warnings, {module}\nwarnings.simplefilter('always')\n{ECHO}"
    (tmp_path / "forking.py").write_text(source)
    start_episodes(tmp_path / "forking.py", 2)
    assert "multi-threaded" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "imports, expression",
    [
        ("", "__import__('numpy').random.rand()"),
        ("import numpy", "numpy.random.rand()"),
        ("import torch", "torch.rand(1)"),
    ],
)
def test_global_generators_follow_episode_seed(imports, expression, tmp_path):
    (tmp_path / "echo.py").write_text(imports + ECHO)
    env = start_episodes(tmp_path / "echo.py", 0)
    env.reset({0: Task(1), 1: Task(1), 2: Task(2)})
    first, repeated, other = (result.observation for result in send_actions(env, dict.fromkeys(range(3), expression)))
    assert first == repeated != other
