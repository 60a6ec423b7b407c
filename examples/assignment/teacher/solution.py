"""The eight functions of the assignment. Each is graded alone, and none needs to call another.

Shapes: B prompts with G completions each give N = B * G completions. P is the prompt length, T the padded completion
length and V the vocabulary size. Indices start at 0.

`mask`, [N, T], is a float tensor: 1 on a completion's tokens, its end-of-sequence token included, and 0 on the padding
after them. Inputs hold arbitrary finite values at the padding. No function may modify its arguments.

A "constant" is a tensor that must receive no gradient, even if it has `requires_grad` set.
"""

from typing import Literal

import torch


def compute_token_logprobs(logits: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """1. The log-probability of each completion token, given all tokens before it.

        result[n, t] = mask[n, t] * log p(ids[n, P + t] | ids[n, :P + t])

    logits: [N, P + T, V], the model's output. The softmax of logits[n, i] is the distribution of token i + 1.
    ids:    [N, P + T], the prompt and then the completion
    mask:   [N, T]
    Returns [N, T].
    """
    length = mask.shape[1]
    distributions = logits[:, -length - 1 : -1].log_softmax(2)
    logprobs = distributions.gather(2, ids[:, -length:, None]).squeeze(2)
    return logprobs * mask


def compute_reinforce_loss(logprobs: torch.Tensor, advantages: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """2. The REINFORCE loss of each token. Minimising it makes completions with a positive advantage more likely.

        result[n, t] = -advantages[n] * logprobs[n, t] * mask[n, t]

    logprobs:   [N, T]
    advantages: [N], a constant
    mask:       [N, T]
    Returns [N, T].
    """
    return -advantages.detach()[:, None] * logprobs * mask


def subtract_baseline(rewards: torch.Tensor) -> torch.Tensor:
    """3. Subtract the leave-one-out baseline: the mean reward of the same prompt's other completions.

        result[b, g] = rewards[b, g] - (sum over j != g of rewards[b, j]) / (G - 1)

    rewards: [B, G], with G >= 2
    Returns [B, G].
    """
    baselines = (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
    return rewards - baselines


def compute_group_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """4. GRPO's advantage: the reward, standardised within its prompt's group.

        result[b, g] = (rewards[b, g] - mean(rewards[b])) / (std(rewards[b]) + 1e-6)

    std is the sample standard deviation, whose variance divides by G - 1.

    rewards: [B, G], with G >= 2
    Returns [B, G].
    """
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)


def compute_clipped_loss(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor, mask: torch.Tensor, clip: float
) -> torch.Tensor:
    """5. The clipped loss of PPO and GRPO, for each token.

        ratio = exp(logprobs[n, t] - old_logprobs[n, t])
        result[n, t] = -min(ratio * advantages[n], clamp(ratio, 1 - clip, 1 + clip) * advantages[n]) * mask[n, t]

    logprobs:     [N, T], under the current weights
    old_logprobs: [N, T], under the weights that sampled the tokens; a constant
    advantages:   [N], a constant
    mask:         [N, T]
    Returns [N, T].
    """
    ratio = (logprobs - old_logprobs.detach()).exp()
    weights = advantages.detach()[:, None]
    return -torch.minimum(ratio * weights, ratio.clamp(1 - clip, 1 + clip) * weights) * mask


def estimate_kl(
    logprobs: torch.Tensor, ref_logprobs: torch.Tensor, mask: torch.Tensor, estimator: Literal["k1", "k2", "k3"]
) -> torch.Tensor:
    """6. An estimate of KL(policy || reference) from each token, where the policy sampled the tokens.

        d = ref_logprobs[n, t] - logprobs[n, t]
        k1: result[n, t] = -d * mask[n, t]
        k2: result[n, t] = d^2 / 2 * mask[n, t]
        k3: result[n, t] = (exp(d) - 1 - d) * mask[n, t]

    logprobs:     [N, T], under the policy
    ref_logprobs: [N, T], under the reference model; a constant
    mask:         [N, T]
    Returns [N, T].
    """
    log_ratio = (ref_logprobs.detach() - logprobs) * mask  # masked first, so that exp cannot overflow on padding
    estimates = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": log_ratio.exp() - 1 - log_ratio}
    return estimates[estimator]


def aggregate_loss(
    token_losses: torch.Tensor,
    mask: torch.Tensor,
    batch_mask: torch.Tensor,
    mode: Literal["sequence", "token", "constant"],
    max_length: int,
) -> torch.Tensor:
    """7. One micro-batch's contribution to the loss of the batch.

    To save memory, a batch of N completions is split into micro-batches, whose gradients are added. So the results for
    the micro-batches must sum to the batch's loss, however the batch is split. With S[n] the sum of completion n's
    token losses, L[n] >= 1 its number of tokens, and sums over all N completions, the batch's loss is:

        sequence: sum(S[n] / L[n]) / N
        token:    sum(S[n]) / sum(L[n])
        constant: sum(S[n]) / (N * max_length)

    token_losses: [M, T], for the M completions of this micro-batch; not necessarily 0 at the padding
    mask:         [M, T], for the same completions
    batch_mask:   [N, T], for all completions of the batch
    max_length:   the sampler's token limit, which is at least T
    Returns a scalar tensor.
    """
    sums = (token_losses * mask).sum(1)
    if mode == "sequence":
        return (sums / mask.sum(1)).sum() / len(batch_mask)
    if mode == "token":
        return sums.sum() / batch_mask.sum()
    return sums.sum() / (len(batch_mask) * max_length)


def compute_gae(
    rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, gamma: float, gae_lambda: float
) -> torch.Tensor:
    """8. Generalised advantage estimation (GAE), which PPO uses instead of groups. For each completion:

        delta[t] = rewards[t] + gamma * values[t + 1] - values[t]
        result[t] = delta[t] + gamma * gae_lambda * result[t + 1]

    After a completion's last token, rewards, values and the result all count as 0.

    rewards: [N, T], the reward for each token
    values:  [N, T], a critic's prediction of the discounted sum of rewards[t:], made before token t; a constant
    mask:    [N, T]
    Returns [N, T], with 0 at the padding.
    """
    values = values.detach() * mask
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    deltas = rewards * mask + gamma * next_values - values
    advantages = deltas.clone()
    for t in reversed(range(mask.shape[1] - 1)):
        advantages[:, t] += gamma * gae_lambda * advantages[:, t + 1]
    return advantages
