"""Tiny random models, a toy task, and helpers that run and inspect training."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import tokenizers
import torch
import transformers

import dapo
import grpo
import ppo
import reinforce_pp
import rloo
from plainrl.distributed import gather_full_tensor
from variants import (
    archer,
    async_rl,
    chord,
    cispo,
    curriculum,
    distill,
    forking_tokens,
    gspo,
    hints,
    kl_cov,
    multi_turn,
    nsr,
    partial_rollouts,
    prorl,
    regression,
    relift,
    rlpr,
    spiral,
    t1,
    ttrl,
    turn_ppo,
)

ROOT = Path(__file__).parents[1]
SCRIPTS = [grpo, ppo, dapo, rloo, reinforce_pp]
VARIANTS = [gspo, cispo, nsr, forking_tokens, kl_cov, ttrl, chord, distill, multi_turn, partial_rollouts, async_rl]
VARIANTS += [regression, prorl, t1, curriculum, hints, relift, rlpr, turn_ppo, archer, spiral]
SCALERL = dict(advantage_scale="centred", loss_aggregation="prompt", drop_flat_groups=True, retire_at=0.5)
RECIPES = {script.__name__.removeprefix("variants."): (script, {}) for script in VARIANTS} | {
    "scalerl": (cispo, SCALERL),
    "clip-cov": (kl_cov, dict(method="clip")),
    "steer": (kl_cov, dict(method="steer", least_weight=0.3)),
    "chord-phi": (chord, dict(token_weighting=True)),
    "kdrl": (distill, dict(method="kdrl", teacher_coef=0.5)),
    "rlsc": (ttrl, dict(method="confidence")),
    "tba": (regression, dict(method="tba", beta=0.3, replay_share=0.5)),
    "apo": (regression, dict(method="apo", beta=0.3, value_samples=3)),
    "pacs": (regression, dict(method="pacs")),
    "rule-reasoner": (curriculum, dict(reweight_datasets=True, max_group_size=0)),
    "prefix-rft": (hints, dict(method="prefix", prefix_decay_steps=2)),
    "rlep": (hints, dict(method="replay", clip_high=0.28)),
    "sasr": (relift, dict(method="sasr", imitation_steps=1, gamma=3.0)),
    "difficulty-filtering": (dapo, dict(min_pass_rate=0.2, max_pass_rate=0.45, group_size=8)),
    "magistral": (dapo, dict(advantage_scale="centred", loss_aggregation="prompt", overlong_penalty=0.1)),
    "noisy-verifier": (nsr, dict(positive_weight=1.5, negative_weight=1 / 6)),
}
WORDS = ["<unk>", "<s>", "</s>", "<end>", *"abcdefghijkl"]
EOS, END = 2, 3

SHAPE = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
WINDOW = dict(sliding_window=4, head_dim=8)
FAMILIES = {
    "llama": dict(SHAPE, attention_dropout=0.5, tie_word_embeddings=True),
    "qwen2": SHAPE,
    "qwen3": dict(SHAPE, head_dim=16),
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4, n_positions=64, resid_pdrop=0.5, attn_pdrop=0.5),
    "mistral": SHAPE | WINDOW,
    "gemma2": dict(SHAPE | WINDOW, final_logit_softcapping=2.0),
    "gemma3_text": dict(SHAPE | WINDOW, layer_types=["sliding_attention", "full_attention"]),
    "granite": dict(SHAPE, logits_scaling=4.0),
    "qwen3_moe": dict(SHAPE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    "lfm2": dict(SHAPE, layer_types=["conv", "full_attention"], block_multiple_of=16),
    "qwen3_5_text": dict(
        SHAPE,
        layer_types=["linear_attention", "full_attention"],
        head_dim=32,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "bloom": dict(hidden_size=32, n_layer=2, n_head=4),
}


def make_model(directory, family="llama", dtype=torch.float32, **changes):
    """Save a base model with no chat template and no pad token, whose generation config adds a second stop token."""
    torch.manual_seed(0)
    ids = dict(vocab_size=len(WORDS), bos_token_id=1, eos_token_id=EOS, pad_token_id=None, initializer_range=0.1)
    config = transformers.AutoConfig.for_model(family, **ids | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(directory)
    vocabulary = WORDS + [f"w{i}" for i in range(config.vocab_size - len(WORDS))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({token: i for i, token in enumerate(vocabulary)}, "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(directory)
    return str(directory)


def make_vision_model(directory):
    """Save a multimodal Gemma 3, which wraps a language model and a vision encoder."""
    make_model(directory, "gemma3_text")
    text_config = json.loads((Path(directory) / "config.json").read_text())
    vision_config = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    vision_config |= dict(image_size=8, patch_size=4)
    config = transformers.Gemma3Config(text_config=text_config, vision_config=vision_config, mm_tokens_per_image=4)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)


def make_task(directory, prefix="a b c d"):
    """Return the arguments of a task with prompts of unequal length. The reward is 1 if a completion contains `a`."""
    prompts = [f"{prefix} {x} {y}" + " l" * (i % 3) for i, x in enumerate("efghi") for y in "abcd"]
    (directory / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
    return dict(
        model=make_model(directory / "model"),
        dataset=(str(directory / "prompts.jsonl"),),
        reward=(get_reward_spec("has_a"),),
        sampler="torch",
        steps=2,
        prompts_per_step=4,
        group_size=4,
        max_new_tokens=6,
        learning_rate=1e-2,
        eval_every=0,
        log_samples=-1,
    )


def make_variant_task(directory):
    """Return the toy task with answers, demonstrations, a teacher, and tokens with digits for majority voting."""
    task = make_task(directory) | dict(model=make_model(directory / "model", vocab_size=19), learning_rate=0.1)
    make_model(directory / "teacher", "qwen3", vocab_size=19)
    rows = [
        row | {"answer": "1", "solution": "a w1" + " b" * (i % 3)}
        for i, row in enumerate(read_log(directory, "prompts"))
    ]
    (directory / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (directory / "easy.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[::4]))
    return task


def build_args(script, task):
    """Return `task` with the additional arguments that `script` requires."""
    if script is archer:
        task = task | dict(critic_steps=1, replayed_turns=4, num_minibatches=1, max_turns=2, group_size=2)
    if script in (multi_turn, turn_ppo, archer, spiral):
        task = {name: value for name, value in task.items() if name not in ("dataset", "reward")}
        return task | dict(environment=get_environment_spec("Chatty"), eval_prompts=4)
    extra_arguments = {
        distill: dict(teacher=str(Path(task["model"]).with_name("teacher"))),
        prorl: dict(ref_every=1),
        t1: dict(ref_decay=0.5),
        curriculum: dict(reward=(get_reward_spec("few_prompts_only"),), prompts_per_step=8, max_group_size=9),
        hints: dict(reward=(get_reward_spec("few_prompts_only"),), prompts_per_step=8, hint_intro="k"),
        relift: dict(reward=(get_reward_spec("few_prompts_only"),), prompts_per_step=8, experts_per_update=3),
        rlpr: dict(answer_marker="b", advantage_scale="none"),  # a tiny std would magnify rounding errors
    }
    return task | extra_arguments.get(script, {})


def build_recipe(method, task):
    """Return the script that implements `method`, and `task` with the flags that select it."""
    script, flags = RECIPES[method]
    if flags.get("reweight_datasets"):
        task = task | dict(dataset=(*task["dataset"], str(Path(task["model"]).with_name("easy.jsonl"))))
    return script, build_args(script, task) | flags


def get_script_name(script):
    return script.__name__.removeprefix("variants.")


def get_environment_spec(name):
    return f"{ROOT / 'tests' / 'toy_environments.py'}:{name}"


def get_reward_spec(name):
    return f"{ROOT / 'tests' / 'toy_rewards.py'}:{name}"


def train(script, task, directory, **changes):
    return script.train(script.Args(**task | changes, run_dir=str(directory)))


def run_resumed_and_uninterrupted(script, task, directory, stop):
    """Return the results of a run resumed from its checkpoint at step `stop`, and those of an uninterrupted run."""
    save = script.RunDirectory.save_if_due

    def save_and_copy(run, step, position):
        save(run, step, position)
        if step == stop:
            shutil.copytree(run.directory, directory / "resumed")

    with patch.object(script.RunDirectory, "save_if_due", save_and_copy):
        uninterrupted = train(script, task, directory / "uninterrupted", save_every=stop)
    saved_rows = read_log(directory / "resumed")[:-1]
    resumed = train(script, task, directory / "resumed", save_every=stop, resume=True)
    assert read_log(resumed)[: len(saved_rows)] == saved_rows and saved_rows  # equal timings: it did not restart
    return read_run_results(resumed), read_run_results(uninterrupted)


def record_unsaved_gradients(script, task, directory, **changes):
    with patch.object(script.RunDirectory, "save_if_due"):
        return record_gradients(script, task, directory, **changes)


def record_gradients(script, task, directory, **changes):
    """Return each optimiser step's unclipped gradient. SGD replaces AdamW, which would amplify rounding errors."""
    gradients = []

    class RecordingSGD(torch.optim.SGD):
        def __init__(self, groups, **_):
            super().__init__(groups)

        def step(self):
            parameters = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
            gradients.append(torch.cat([gather_full_tensor(p.grad).flatten() for p in parameters] or [torch.zeros(1)]))
            super().step()

    with patch("torch.optim.AdamW", RecordingSGD):
        train(script, task, directory, max_grad_norm=1e6, **changes)
    return gradients


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected) and any(gradient.norm() > 1e-3 for gradient in expected)
    for actual_gradient, expected_gradient in zip(actual, expected):
        assert (actual_gradient - expected_gradient).norm() <= tolerance * expected_gradient.norm() + 1e-7


def compute_reference_logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    """Return the completion's log-probs from the model's own forward pass, without padding, a cache or a mask."""
    ids = torch.tensor(prompt_ids + completion_ids, device=model.device)
    logits = model(ids[None], use_cache=False).logits[0, len(prompt_ids) - 1 : -1].float()
    return (logits / temperature).log_softmax(1).gather(1, ids[len(prompt_ids) :, None])[:, 0]


def load_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def read_log(directory, name="metrics"):
    return [json.loads(line) for line in (Path(directory) / f"{name}.jsonl").read_text().splitlines()]


def read_run_results(directory):
    """Return a run's metrics without time and memory, its samples, and the bytes of its saved weights."""
    rows = read_log(directory)
    metrics = [{key: row[key] for key in row if not key.startswith(("time/", "system/"))} for row in rows]
    samples = [row | {"steps": None} for row in read_log(directory, "samples")]  # a resume may raise --steps
    return metrics, samples, (Path(directory) / "model" / "model.safetensors").read_bytes()


def read_config(directory):
    return json.loads((Path(directory) / "config.json").read_text())


def format_flags(settings):
    pairs = [(f"--{name.replace('_', '-')}", value) for name, value in settings.items()]
    groups = [
        [flag] if value is True else [flag, *value] if isinstance(value, tuple) else [flag, value]
        for flag, value in pairs
    ]
    return [str(argument) for group in groups for argument in group]


def start_python_process(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_process(process, succeeds=True):
    """Return the process's output. The timeout turns a deadlock into a test failure."""
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output[-6000:]
    return output


def run_python_process(*arguments, succeeds=True, **environment):
    return wait_for_process(start_python_process(*arguments, **environment), succeeds)


def commit_all(directory):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "t"]):
        subprocess.run(["git", *command], cwd=directory, check=True, capture_output=True)
