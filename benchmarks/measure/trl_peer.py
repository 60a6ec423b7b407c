"""TRL's GRPOTrainer, configured to match grpo.py with the same arguments: prompts, rewards, loss and precision."""

import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from grpo import Args
from plainrl.data.messages import to_messages
from plainrl.hardware import get_compute_dtype
from utils.dataset import load_prompts
from utils.rewards import Rewards
from utils.tokenization import load_tokenizer


def build_trl_config(args: Args, micro_batch_size: int, generation: str, max_length: int) -> trl.GRPOConfig:
    """`max_length` is the maximum number of tokens in a prompt and its completion."""
    on_gpu = torch.cuda.is_available()
    completion_count = args.prompts_per_step * args.group_size
    # By default, continuous batching on a CPU sizes its cache by the machine's memory.
    batching_config = (
        None if on_gpu else {"num_blocks": completion_count * (max_length // 256 + 2), "max_batch_tokens": 512}
    )
    return trl.GRPOConfig(
        output_dir=tempfile.mkdtemp(),
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=not on_gpu,
        bf16=get_compute_dtype(args.precision) == torch.bfloat16,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=completion_count // micro_batch_size,
        use_transformers_continuous_batching=generation == "continuous",
        transformers_continuous_batching_config=batching_config,
        use_vllm=generation == "vllm",
        vllm_max_model_length=max_length,
        num_generations=args.group_size,
        max_completion_length=args.max_new_tokens,
        temperature=args.temperature,
        loss_type="grpo",
        beta=args.kl_coef,
        use_bias_correction_kl=False,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        max_grad_norm=args.max_grad_norm,
        max_steps=args.steps,
        seed=args.seed,
        shuffle_dataset=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
    )


class TrlTrainer(trl.GRPOTrainer):
    """Record the timings that grpo.py logs. `generation` is "generate", "continuous" or "vllm"."""

    def __init__(self, args: Args, micro_batch_size: int, generation: str) -> None:
        tokenizer = load_tokenizer(args)
        train_prompts, _ = load_prompts(args, tokenizer)
        stream = train_prompts.take(0, args.steps * args.prompts_per_step)
        rewards = Rewards(args.reward, args.reward_weights, stream)
        rows = [
            {"prompt": to_messages(prompt.row["prompt"], args.system_prompt), "index": i}
            for i, prompt in enumerate(stream)
        ]

        def reward(completions: list[Any], completion_ids: list[list[int]], index: list[int], **_: Any) -> Any:
            texts = [completion[0]["content"] for completion in completions]
            return [score.total for score in rewards([stream[i] for i in index], texts, completion_ids, index)]

        max_length = max(len(prompt.ids) for prompt in stream) + args.max_new_tokens
        config = build_trl_config(args, micro_batch_size, generation, max_length)
        self.timer = StepTimer()
        dataset = datasets.Dataset.from_list(rows)
        super().__init__(args.model, reward, config, dataset, processing_class=tokenizer, callbacks=[self.timer])

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        result = super()._generate_single_turn(*args, **kwargs)
        self.timer.steps[-1] |= {"time/generate": time.perf_counter() - start_time}
        self.timer.steps[-1] |= {"generated_tokens": sum(map(len, result[0]))}
        return result


class StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.steps.append({})
        self.start_time = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.steps[-1]["time/step"] = time.perf_counter() - self.start_time
