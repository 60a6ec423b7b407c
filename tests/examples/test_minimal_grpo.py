"""examples/minimal_grpo.py is self-contained, and computes the gradient of grpo.py."""

import ast
import sys
from pathlib import Path

import pytest
import torch
import transformers

import forks
import grpo
import toy
from examples import minimal_grpo
from plainrl.data import Prompt
from utils.completions import Completion, Score

SOURCE = Path(minimal_grpo.__file__).read_text()


def flatten_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def sample_toy_rollout(model, tokenizer, monkeypatch):
    """Four groups with prompts of unequal length. The first group's rewards are all equal."""
    monkeypatch.setattr(minimal_grpo, "format_prompt", lambda problem: "a b " + "c " * problem[0])
    monkeypatch.setattr(minimal_grpo, "compute_reward", lambda problem, text, _: float(problem[0] > 0 and "d" in text))
    problems = [(index, 0) for index in range(4) for _ in range(minimal_grpo.GROUP_SIZE)]
    torch.manual_seed(0)
    return minimal_grpo.generate_rollout(model, tokenizer, problems, do_sample=True)


def test_source_has_at_most_200_lines_and_no_project_import():
    nodes = list(ast.walk(ast.parse(SOURCE)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert set(modules) - sys.stdlib_module_names == {"torch", "transformers", "tyro"}
    assert len(SOURCE.splitlines()) <= 200


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2's absolute positions expose a shift from left padding
def test_gradient_equals_grpo_gradient_on_same_rollout(family, tmp_path, monkeypatch, accelerator):
    directory = toy.make_model(tmp_path, family)
    model, tokenizer = minimal_grpo.load_model(directory)
    rollout = sample_toy_rollout(model, tokenizer, monkeypatch)
    minimal_grpo.accumulate_gradient(model, rollout)
    assert len(rollout.mask.sum(1).unique()) > 2

    args = grpo.Args(model=directory, precision="float32", max_new_tokens=minimal_grpo.MAX_NEW_TOKENS)
    grpo_model = grpo.load_model(args, trainable=True)
    prompt_length = rollout.ids.shape[1] - rollout.mask.shape[1]
    completions = []
    for index, row in enumerate(rollout.ids):
        prompt_ids = row[:prompt_length][rollout.attention_mask[index, :prompt_length] == 1].tolist()
        ids = row[prompt_length:].tolist()
        ids = ids[: next((t + 1 for t, token in enumerate(ids) if token in (toy.EOS, toy.END)), None)]
        reward = rollout.rewards[index].item()
        completions.append(
            Completion(
                Prompt(prompt_ids, {}, "toy"),
                group=index // minimal_grpo.GROUP_SIZE,
                ids=ids,
                logprobs=toy.compute_reference_logprobs(grpo_model, prompt_ids, ids).tolist(),
                score=Score(reward, reward, {}),
            )
        )
    rewards, batch = grpo.make_batch(completions, args)
    batch.advantages = grpo.compute_advantages(rewards, batch, args)
    batch.weights = grpo.loss_weights(batch.mask, args)
    batcher = grpo.MicroBatcher(accelerator, args, grpo.can_share_prefixes(grpo_model, args))
    indices = list(range(len(completions)))
    batcher.backward(grpo.Policy(grpo_model, args), grpo.compute_loss, completions, indices, batch)
    toy.assert_same_gradients([flatten_gradient(model)], [flatten_gradient(grpo_model)])


def test_sampling_ignores_model_generation_defaults(tmp_path, monkeypatch):
    directory = toy.make_model(tmp_path, vocab_size=200)
    expected = sample_toy_rollout(*minimal_grpo.load_model(directory), monkeypatch)
    defaults = dict(do_sample=True, temperature=0.1, top_p=0.5, repetition_penalty=3.0)
    transformers.GenerationConfig(eos_token_id=[toy.EOS, toy.END], **defaults).save_pretrained(directory)
    assert torch.equal(sample_toy_rollout(*minimal_grpo.load_model(directory), monkeypatch).ids, expected.ids)


@pytest.mark.parametrize(
    ("text", "is_finished", "expected"),
    [(" 55.", True, 1), (" 55.", False, 0), (" 555", True, 0), (" 5 55", True, 0), (" 55.5", True, 0), ("", True, 0)],
)
def test_reward_requires_correct_sum_and_eos(text, is_finished, expected):
    assert minimal_grpo.compute_reward((47, 8), text, is_finished) == expected


def test_held_out_problems_are_not_trained_on():
    train_problems, eval_problems = minimal_grpo.split_problems()
    assert len(set(eval_problems) - set(train_problems)) == minimal_grpo.EVAL_PROBLEMS


def test_copy_runs_with_flags_when_no_group_has_a_reward(task, tmp_path):
    (tmp_path / "copy.py").write_text(SOURCE)
    output = forks.run_python_file(tmp_path / "copy.py", "--model", task["model"], "--steps", 2, "--seed", 5)
    assert "step 2: training reward 0%" in output and output.count("held-out reward") == 2


def test_notebook_cell_ignores_kernel_flags(task, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    exec(SOURCE.replace(minimal_grpo.Args.model, task["model"]), {"__name__": "__main__"})
    assert f"step {minimal_grpo.Args.steps}:" in capsys.readouterr().out
