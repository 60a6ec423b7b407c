"""Train a model to follow instructions: an SFT cold start on its own edited responses, and then GRPO.

python -m examples.follow_instructions --run-dir runs/instructions

After an interruption, the same command resumes.
"""

import json
import random
from pathlib import Path
from typing import Annotated

import tyro

import grpo
from examples.instruction_editor import Row, edit_response
from plainrl.data.tasks import instructions
from plainrl.runs import handle_cli_errors
from plainrl.runs.logs import write_atomically
from supervised import sft
from utils.sampler import GenerationRequest, TorchSampler
from utils.tokenization import build_stop_criteria, load_tokenizer

SFT_BATCH_SIZE = 8  # examples per step
EDITS_PER_RESPONSE = 5  # each with a different set of instructions
MAX_RESPONSE_TOKENS = 72  # for the starting model's responses
MAX_NEW_TOKENS = 128  # GRPO truncates a completion at this length


def sample_responses(model: str, response_count: int) -> list[Row]:
    """Sample the starting model on requests without instructions. SFT on greedy responses would cause repetition."""
    grpo.create_accelerator()
    args = grpo.Args(model=model)
    tokenizer = load_tokenizer(args)
    causal_lm = grpo.load_model(args, trainable=True).to(grpo.PartialState().device)
    sampler = TorchSampler(causal_lm, build_stop_criteria(causal_lm, tokenizer, ()), 1024, args)
    rng = random.Random(1)
    requests = [instructions.sample_request(rng) for _ in range(response_count)]
    chats = [[{"role": "user", "content": request}] for request, _ in requests]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    outputs = sampler.generate(
        [GenerationRequest(ids, seed, MAX_RESPONSE_TOKENS, temperature=0.6) for seed, ids in enumerate(prompts)]
    )
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids, _ in outputs]
    return [{"request": request, "topic": topic, "text": text} for (request, topic), text in zip(requests, texts)]


def create_edited_examples(responses: list[Row], rng: random.Random) -> list[Row]:
    """Edit each response for several sets of instructions. Keep only the edits that get the maximum reward."""
    examples = []
    for response in responses * EDITS_PER_RESPONSE:
        row = instructions.sample_row(rng, response["request"], response["topic"])
        text = edit_response(response["text"], row)
        if instructions.verify_completion(text, row) == 1:
            examples.append({"prompt": row["prompt"], "completion": text})
    return examples


def runs_on(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Penalise a completion that reaches MAX_NEW_TOKENS. With only the task's reward, more completions do."""
    return [-0.5 * (len(ids) >= MAX_NEW_TOKENS) for ids in completion_ids]


def save_rows(rows: list[Row], path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(rows, indent=0))


def main(
    run_dir: Path,
    model: str = grpo.Args.model,
    response_count: Annotated[int, tyro.conf.arg(name="drafts")] = 800,
    sft_steps: int = 160,
    steps: int = 120,
    seed: int = 1,
) -> None:
    """Train, and save the final model in RUN_DIR/grpo/model.

    Args:
        run_dir: The output directory of the three stages.
        model: The model to start from.
        response_count: The number of the starting model's responses to edit.
        sft_steps: The number of SFT steps.
        steps: The number of GRPO steps.
        seed: For the edits, SFT and GRPO. The starting model's responses are the same for every seed.
    """
    # 1. Sample responses to requests without instructions, and edit each to follow some formatting instructions.
    run_dir.mkdir(parents=True, exist_ok=True)
    responses_file = run_dir / "drafts.json"
    if not responses_file.exists():
        save_rows(sample_responses(model, response_count), responses_file)
    save_rows(
        create_edited_examples(json.loads(responses_file.read_text()), random.Random(seed)), run_dir / "edited.json"
    )

    # 2. SFT on the edits. After it, the model sometimes samples each format, so the reward can reinforce it.
    sft_args = sft.Args(
        model=model,
        dataset=(str(run_dir / "edited.json"),),
        steps=sft_steps,
        prompts_per_step=SFT_BATCH_SIZE,
        learning_rate=2e-4,
        warmup_steps=5,
        lr_schedule="linear",
        eval_every=0,
        save_every=40,
        seed=seed,
        run_dir=str(run_dir / "sft"),
        resume=True,
    )
    sft_directory = sft.train(sft_args)

    # 3. GRPO, on the task's own reward and the penalty.
    grpo_args = grpo.Args(
        model=str(sft_directory / "model"),
        dataset=("instructions",),
        reward=("task", runs_on),  # type: ignore[arg-type]  # Python callers may pass a function
        steps=steps,
        prompts_per_step=12,
        group_size=4,
        max_new_tokens=MAX_NEW_TOKENS,
        temperature=0.8,
        learning_rate=2e-5,
        lr_schedule="linear",
        eval_every=40,
        seed=seed,
        run_dir=str(run_dir / "grpo"),
        resume=True,
    )
    grpo.train(grpo_args)


if __name__ == "__main__":
    with handle_cli_errors():
        tyro.cli(main)
