"""Process exit: on a signal, and with libraries whose atexit handlers crash or hang."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import forks
import toy
from naive import write_rows

PROGRAM_HEADER = "import os, sys, time, types\n"
PROGRAM_HEADER += "from plainrl.errors import InputError\nfrom plainrl.runs.error_handling import handle_cli_errors\n"
FAKE_VLLM_IMPORT = "sys.modules['vllm'] = types.ModuleType('vllm')\n"
CONTROL_CODES = "\x1b[2J\x07\x9b\u202e"
PID_1_LAUNCHER = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]


@pytest.mark.parametrize(
    "statement, last_line",
    [
        ("pass", None),
        ("sys.exit(0)", None),
        ("raise InputError('a reason \\x1b[2J')", r"error: a reason \x1b[2J"),
        ("raise OSError('a full disk \\x1b[2J')", r"error: a full disk \x1b[2J. Check that path"),
        ("raise KeyboardInterrupt", "Stopped. --resume continues from the last checkpoint."),
        ("{}['my edit']", "KeyError: 'my edit'"),
    ],
)
def test_handle_cli_errors_exits_immediately_when_vllm_is_imported(statement, last_line, tmp_path):
    program = f"try:\n    with handle_cli_errors(): print('output'); {statement}\nfinally:\n    print('too late')"
    (tmp_path / "program.py").write_text(PROGRAM_HEADER + FAKE_VLLM_IMPORT + program)
    output = forks.run_python_file(tmp_path / "program.py", succeeds=not last_line)
    lines = output.splitlines()
    lines.remove("output")
    assert lines[-1].startswith(last_line) if last_line else not lines
    assert "too late" not in lines and ("Traceback" in output) == ("my edit" in statement)


def test_handle_cli_errors_restores_sigterm_in_forked_worker(tmp_path):
    worker = "if not os.fork(): os.kill(os.getpid(), 15); time.sleep(5)\n    print(os.wait()[1])"
    (tmp_path / "program.py").write_text(f"{PROGRAM_HEADER}with handle_cli_errors():\n    {worker}")
    assert forks.run_python_file(tmp_path / "program.py") == "15\n"


def test_output_escapes_control_characters_in_completions(task, tmp_path):
    """Each token contains terminal control codes. The evaluation prints a completion, and a reward then quotes one."""
    model = shutil.copytree(task["model"], tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {word + CONTROL_CODES * (i > toy.END): i for word, i in vocabulary.items()}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    prompts = [{"prompt": f"{x}{CONTROL_CODES} {y}{CONTROL_CODES}"} for x in "abcde" for y in "efgh"]
    task = task | dict(dataset=write_rows(tmp_path / "prompts.jsonl", prompts))
    (tmp_path / "quotes.py").write_text(
        "def f(completions, **_):\n"
        "    if len(completions) == 16:\n"
        "        raise ValueError('cannot parse ' + max(completions))\n"
        "    return [{'score': 0, max(completions): 1} for _ in completions]\n"
    )
    flags = dict(model=model, reward=(f"{tmp_path}/quotes.py:f",), eval_every=1, run_dir=tmp_path / "run")
    output = forks.run_python_file("grpo.py", *toy.format_flags(task | flags), succeeds=False)
    [example] = [line for line in output.splitlines() if " -> " in line]
    last_line = output.splitlines()[-1]
    assert last_line.startswith("error: ") and "cannot parse" in last_line and "Traceback" not in output
    assert all(ascii(CONTROL_CODES)[1:-1] in text for text in (*example.split(" -> "), last_line)), output
    assert not set(output) & set("\x1b\x07\x9b\u202e")


def test_handle_cli_errors_handles_sigterm_as_pid_1():
    if not shutil.which("unshare") or subprocess.run([*PID_1_LAUNCHER, "true"], capture_output=True).returncode:
        pytest.skip("no process namespaces here")
    program = PROGRAM_HEADER + "with handle_cli_errors(): print(os.getpid(), flush=True); time.sleep(60)"
    command = [*PID_1_LAUNCHER, sys.executable, "-c", program]
    process = subprocess.Popen(command, cwd=toy.ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout.readline() == "1\n"
    os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), signal.SIGTERM)
    assert toy.wait_for_process(process, succeeds=False).startswith("Stopped.")


def test_script_imports_lazily_runs_without_unix_modules_and_respects_tqdm_disable(task, tmp_path):
    """Each check needs a new interpreter. The libraries are imported first, since they need these modules on Linux."""
    program = (
        "import contextlib, sys, runpy, accelerate\n"
        "flags, sys.argv[1:] = sys.argv[1:], ['--help']\n"
        "with contextlib.suppress(SystemExit): runpy.run_path('grpo.py', run_name='__main__')\n"
        "assert not {'transformers.modeling_utils', 'wandb'} & sys.modules.keys()\n"
        "import torch._dynamo, transformers.models.llama.modeling_llama\n"
        "for name in [name for name in sys.modules if name.split('.')[0] in ('utils', 'plainrl')]:\n"
        "    del sys.modules[name]\n"
        "sys.modules.update(fcntl=None, resource=None)\n"
        "sys.argv[1:] = flags\n"
        "runpy.run_path('grpo.py', run_name='__main__')"
    )
    output = toy.run_python_process("-c", program, *toy.format_flags(task | dict(run_dir=tmp_path)), TQDM_DISABLE="1")
    assert "--micro-batch-tokens" in output and "Done." in output and "step/s" not in output and "s/step" not in output
