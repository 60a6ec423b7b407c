"""The Python interface: importing a script, calling `train`, and running the notebook in a real kernel."""

import base64
import importlib
import random
import sys

import datasets
import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

import plainrl
import toy
from plainrl import InputError, notebook
from supervised import dpo, reward_model, sft


@pytest.mark.slow
def test_quickstart_learns_and_plots_in_empty_directory(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "plainrl").symlink_to(toy.ROOT / "plainrl")  # an installation exposes only this package
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    quickstart = nbformat.read(toy.ROOT / "examples" / "quickstart.ipynb", as_version=4)
    NotebookClient(quickstart, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    results = [
        out for cell in quickstart.cells for out in cell.get("outputs", []) if out.output_type == "execute_result"
    ]
    assert [base64.b64decode(result.data["image/png"])[1:4] for result in results] == [b"PNG", b"PNG"]
    first, second = map(toy.read_log, sorted((tmp_path / "runs").iterdir()))
    assert first[-1]["eval/reward"] > first[0]["eval/reward"] + 0.3
    assert second[-1]["completion_length"] < first[-1]["completion_length"] - 1


def test_script_import_reports_shadowing_utils(tmp_path, monkeypatch):
    (tmp_path / "utils.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "utils")
    with pytest.raises(ImportError, match=r"utils\.py shadows PlainRL's own"):
        importlib.import_module("plainrl.ppo")


def test_train_preserves_rng_state_and_uses_edited_reward(task, tmp_path, monkeypatch):
    from plainrl.grpo import Args, train

    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    monkeypatch.chdir(tmp_path)
    rows = datasets.Dataset.from_list([{"prompt": "a b"}, {"prompt": "a c"}])
    before = get_rng_states()
    runs = [
        train(Args(**task | dict(dataset=rows, steps=1, reward=lambda completions, n=n: [n] * len(completions))))
        for n in (3, 4)
    ]
    assert get_rng_states() == before
    assert [toy.read_log(run)[0]["reward"] for run in runs] == [3, 4]

    plotted = []
    monkeypatch.setattr(
        "plainrl.experiments.figures.draw_curve", lambda panel, run, *_: plotted.append(run) or panel.plot()[:0]
    )
    monkeypatch.setattr("plainrl.experiments.figures.add_legend", lambda *_: None)
    plainrl.curves(*runs, metrics=["reward"], labels=["three", "four"])
    assert {run.label: run.get_values_by_step("reward") for run in plotted} == {"three": {1: [3]}, "four": {1: [4]}}
    with pytest.raises(InputError, match="grad_norm"):
        notebook.curves(*runs, metrics=["rewards"])


@pytest.mark.parametrize("script_module", [sft, reward_model, dpo])
@pytest.mark.parametrize("flags", [dict(steps=-1), dict(lr_schedule="step"), dict(learning_rate="fast")])
def test_args_validates_values_like_command_line(script_module, flags):
    with pytest.raises(InputError, match=next(iter(flags))):
        script_module.Args(**flags)
