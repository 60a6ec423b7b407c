import gc
import os
import signal
import sys
from multiprocessing import forkserver

if not os.environ.get("PLAINRL_TEST_GPU"):  # the other tests' tolerances assume float32
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

import pytest
import transformers
from accelerate import Accelerator

import forks
import toy
from plainrl import processes

gc.freeze()  # otherwise each full collection traverses the libraries' objects, which takes longer than a toy run
# transformers formats each config that it loads for a message that is never shown, which is 5% of a toy run.
transformers.PreTrainedConfig.__repr__ = object.__repr__


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Start this process's only fork server. That of the claims trains, so its children cannot join a process group."""
    forkserver.set_forkserver_preload(forks.LIBRARIES)
    forkserver.ensure_running()


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    """Arguments for a tiny model on a toy task."""
    return toy.make_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="session")
def variant_task(tmp_path_factory):
    return toy.make_variant_task(tmp_path_factory.mktemp("variant_task"))


@pytest.fixture(params=toy.SCRIPTS, ids=lambda script: script.__name__)
def script(request):
    return request.param


@pytest.fixture
def accelerator():
    return Accelerator(cpu=True)


@pytest.fixture(autouse=True)
def reset_process_state():
    """Undo what commands that ran in this process left behind: signal handlers, and users' directories in sys.path.

    A child process inherits sys.path, where an earlier test's tools.py would shadow the project's tools/.
    """
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    sys.path[:] = [directory for directory in sys.path if not os.path.isfile(os.path.join(directory, "tools.py"))]


@pytest.fixture(autouse=True)
def fast_async_children(monkeypatch):
    """Start the generators and the scorer of async_rl.py from the fork server, which has imported the libraries."""
    spawn = processes.spawn

    def spawn_child(target, *arguments, **options):
        start = forks.spawn_from_fork_server if target.__name__ == "serve" else spawn
        return start(target, *arguments, **options)

    monkeypatch.setattr(processes, "spawn", spawn_child)
