"""The first step of `python grpo.py`, run function by function, with the intermediate values printed.

python -m examples.one_batch
"""

import random

import torch
import transformers
from accelerate import Accelerator

import grpo
from utils.packing import pack_completions


def main(args: grpo.Args) -> None:
    accelerator = Accelerator(cpu=True)
    transformers.logging.disable_progress_bar()
    tokenizer = grpo.load_tokenizer(args)
    model = grpo.load_model(args, trainable=True)
    prompts = grpo.load_prompts(args, tokenizer)[0].take(0, args.prompts_per_step)
    policy = grpo.Policy(model, args)
    batcher = grpo.MicroBatcher(accelerator, args, grpo.can_share_prefixes(model, args))

    rng = random.Random(f"{args.seed} 1")
    rng.getrandbits(31)  # `train` uses its first random number to seed the rewards
    sampler = grpo.TorchSampler(model, grpo.build_stop_criteria(model, tokenizer), args.max_prompt_tokens, args)
    completions = grpo.sample(sampler, prompts, args.group_size, args.temperature, rng)
    grpo.score(completions, grpo.Rewards(args.reward, args.reward_weights, prompts), tokenizer)
    rewards, batch = grpo.make_batch(completions, args)
    batch.advantages = grpo.compute_advantages(rewards, batch, args)
    batch.weights = grpo.loss_weights(batch.mask, args)
    print("Right answers in each group:", rewards.view(-1, args.group_size).sum(1).int().tolist())

    best_index = int(batch.advantages[:, 0].argmax())
    group = [best_index - best_index % args.group_size + i for i in range(args.group_size)]
    print(f"\n{completions[best_index].prompt.row['prompt']}\nreward  advantage  completion")
    for i in group:
        print(f"{rewards[i]:6.0f} {batch.advantages[i, 0]:+10.3f}  {completions[i].text!r}")

    logprobs = batch.sampler_logprobs.clone().requires_grad_()
    grpo.compute_loss(logprobs, batch, args)[0].backward()
    assert logprobs.grad is not None
    print("\ntoken        log-prob   weight  d loss / d log-prob")
    for t, token in enumerate(completions[best_index].ids[:6]):
        columns = (
            f"{logprobs[best_index, t]:8.3f} {batch.weights[best_index, t]:8.5f} {logprobs.grad[best_index, t]:+9.5f}"
        )
        print(f"{tokenizer.decode(token)!r:12} {columns}")

    active_indices = grpo.select_active_indices(batch, args)
    micro_batches = pack_completions(completions, active_indices, args.micro_batch_tokens, batcher.share_prefix)
    rows = [row for micro_batch in micro_batches for row in micro_batch]
    total_tokens = sum(len(c.prompt.ids) + len(c.ids) for c in completions)
    print(f"\nOf the rollout's {total_tokens} tokens, the update computes {sum(len(row.tokens) for row in rows)}.")
    update = batcher.backward(policy, grpo.compute_loss, completions, active_indices, batch)
    optimizer = torch.optim.AdamW([{"params": policy.parameters(), "peak_lr": args.learning_rate}], weight_decay=0)
    norm = grpo.optimizer_step(optimizer, update, 1, args)
    print(f"The loss is {abs(update['loss']):.6f}, and the gradient's norm {norm:.3f}.")

    updated_logprobs = batcher.infer(policy, completions, group)
    print("\nreward  log-prob before   after")
    for i in group:
        print(f"{rewards[i]:6.0f} {batch.sampler_logprobs[i].sum():16.2f} {updated_logprobs[i].sum():7.2f}")


if __name__ == "__main__":
    main(grpo.Args())
