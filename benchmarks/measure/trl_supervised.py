"""Train the scripts of supervised/ and TRL's trainers on the same rows, and compare their gradients.

python -m benchmarks.measure.trl_supervised

Each side tokenises the rows itself. They share a chat template that emits nothing after the end-of-turn token,
since TRL would train on that too.
"""

import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest.mock import patch

import datasets
import torch
import transformers
import tyro
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plainrl.data.rows import Row
from plainrl.data.tasks import load_task_rows
from plainrl.runs import RunDirectory

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SMOOTHING_OPTIONS = dict(beta=2.0, label_smoothing=0.1)
# For each case: the script, its flags, and TRL's options for the same loss.
CASES: dict[str, tuple[str, Row, Row]] = {
    "sft": ("sft", {}, dict(assistant_only_loss=True)),
    "dft": ("sft", dict(dft=True), dict(assistant_only_loss=True, loss_type="dft")),
    "reward_model": ("reward_model", {}, {}),
    "centred": ("reward_model", dict(centre_coef=0.01), dict(center_rewards_coefficient=0.01)),
    "dpo": ("dpo", {}, {}),
    "hinge": ("dpo", dict(method="hinge"), dict(loss_type=["hinge"])),
    "ipo": ("dpo", dict(method="ipo"), dict(loss_type=["ipo"])),
    "imitation": ("dpo", dict(imitation_coef=0.5), dict(loss_type=["sigmoid", "sft"], loss_weights=[1.0, 0.5])),
    "simpo": (
        "dpo",
        dict(method="simpo", **SMOOTHING_OPTIONS),
        dict(loss_type="simpo", cpo_alpha=0, **SMOOTHING_OPTIONS),
    ),
}


def make_rows(script: str, row_count: int, prompt_sentences: int, reply_sentences: int) -> list[Row]:
    """A turn has between half and all of its maximum number of word problems, each of about 20 tokens."""
    rng = random.Random(0)
    sentences = [row["prompt"] for row in load_task_rows("arithmetic")]

    def create_turn(role: str) -> list[Row]:
        maximum = prompt_sentences if role == "user" else reply_sentences
        return [{"role": role, "content": " ".join(rng.sample(sentences, rng.randint((maximum + 1) // 2, maximum)))}]

    if script == "sft":
        return [
            {
                "messages": create_turn("user")
                + create_turn("assistant")
                + create_turn("user")
                + create_turn("assistant")
            }
            for _ in range(row_count)
        ]
    rows: list[Row] = [
        dict(prompt=create_turn("user"), chosen=create_turn("assistant"), rejected=create_turn("assistant"))
        for _ in range(row_count)
    ]
    return [row | {"margin": rng.random()} for row in rows] if script == "reward_model" else rows


def run_plainrl(script: str, model: str, rows: list[Row], steps: int, **flags: Any) -> list[Row]:
    """Each step uses all the rows. The learning rate is 0, so AdamW runs but does not change the weights."""
    module = import_module(f"supervised.{script}")
    with tempfile.TemporaryDirectory() as directory, patch.object(RunDirectory, "save_if_due"):
        flags |= dict(steps=steps, prompts_per_step=len(rows), learning_rate=0, max_grad_norm=1e9, precision="float32")
        run = module.train(module.Args(model=model, dataset=rows, eval_every=0, run_dir=directory, **flags))
        return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))


def run_trl(script: str, model: str, rows: list[Row], steps: int, micro_batch_size: int, **options: Any) -> list[Row]:
    import trl
    from trl.experimental import cpo

    config_class, trainer_class = {
        "sft": (trl.SFTConfig, trl.SFTTrainer),
        "reward_model": (trl.RewardConfig, trl.RewardTrainer),
        "dpo": (cpo.CPOConfig, cpo.CPOTrainer) if "cpo_alpha" in options else (trl.DPOConfig, trl.DPOTrainer),
    }[script]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    with tempfile.TemporaryDirectory() as directory:
        config = config_class(
            output_dir=directory,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=len(rows) // micro_batch_size,
            learning_rate=0,
            max_grad_norm=1e9,
            max_steps=steps,
            max_length=2048,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            logging_steps=1,
            **options,
        )
        trainer = trainer_class(
            model, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return trainer.state.log_history[:steps]


def compare_gradients(case: str, model: str) -> None:
    """Compare the second step, after one step of gradient descent, since DPO starts with all margins at 0."""
    script, flags, options = CASES[case]
    rows = make_rows(script, 4, 1, 2)
    gradients = []

    def apply_gradient_descent(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        parameters.sort(key=lambda p: p.dim())  # TRL splits its parameter groups by weight decay
        gradients.append(torch.cat([p.grad.flatten() for p in parameters]))
        for parameter in parameters:
            parameter.data -= 0.005 * parameter.grad / gradients[-1].norm()

    with register_optimizer_step_pre_hook(apply_gradient_descent):
        plainrl_loss = run_plainrl(script, model, rows, 2, micro_batch_tokens=200, **flags)[-1]["loss"]
        trl_loss = run_trl(script, model, rows, 2, len(rows), **options)[-1]["loss"]
    difference = (gradients[1] - gradients[3]).norm() / gradients[3].norm()
    print(
        f"{case}: loss {plainrl_loss:.6f}, TRL's {trl_loss:.6f}; relative gradient difference {difference:.1e}",
        flush=True,
    )


def measure_step_seconds(train: Callable[[], object]) -> float:
    """The median time between the optimiser steps of `train`."""
    timestamps: list[float] = []

    def record_timestamp(*_: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        timestamps.append(time.perf_counter())

    with register_optimizer_step_pre_hook(record_timestamp):
        train()
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(timestamps))


def save_model(script: str, model: str, directory: str, layers: int | None = None) -> str:
    """Save the model that both trainers of `script` load, so that they have the same template and the same head."""
    options: Row = {"dtype": torch.float32} | ({"num_hidden_layers": layers} if layers else {})
    if script == "reward_model":
        network = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, **options)
    else:
        network = transformers.AutoModelForCausalLM.from_pretrained(model, **options)
    network.save_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(directory)
    return directory


def main(
    cases: tuple[str, ...] = tuple(CASES), model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", layers: int | None = None
) -> None:
    """Compare each case's loss and gradient with TRL's.

    Args:
        cases: the losses to compare
        model: its tokenizer must have ChatML's special tokens
        layers: keep only this number of the model's layers, to save time
    """
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    for case in cases:
        with tempfile.TemporaryDirectory() as directory:
            compare_gradients(case, save_model(CASES[case][0], model, directory, layers))


if __name__ == "__main__":
    tyro.cli(main)
