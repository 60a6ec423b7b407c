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
    raise NotImplementedError("compute_token_logprobs is not implemented in functions.py")


def compute_reinforce_loss(logprobs: torch.Tensor, advantages: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """2. The REINFORCE loss of each token. Minimising it makes completions with a positive advantage more likely.

        result[n, t] = -advantages[n] * logprobs[n, t] * mask[n, t]

    logprobs:   [N, T]
    advantages: [N], a constant
    mask:       [N, T]
    Returns [N, T].
    """
    raise NotImplementedError("compute_reinforce_loss is not implemented in functions.py")


def subtract_baseline(rewards: torch.Tensor) -> torch.Tensor:
    """3. Subtract the leave-one-out baseline: the mean reward of the same prompt's other completions.

        result[b, g] = rewards[b, g] - (sum over j != g of rewards[b, j]) / (G - 1)

    rewards: [B, G], with G >= 2
    Returns [B, G].
    """
    raise NotImplementedError("subtract_baseline is not implemented in functions.py")


def compute_group_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """4. GRPO's advantage: the reward, standardised within its prompt's group.

        result[b, g] = (rewards[b, g] - mean(rewards[b])) / (std(rewards[b]) + 1e-6)

    std is the sample standard deviation, whose variance divides by G - 1.

    rewards: [B, G], with G >= 2
    Returns [B, G].
    """
    raise NotImplementedError("compute_group_advantages is not implemented in functions.py")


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
    raise NotImplementedError("compute_clipped_loss is not implemented in functions.py")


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
    raise NotImplementedError("estimate_kl is not implemented in functions.py")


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
    raise NotImplementedError("aggregate_loss is not implemented in functions.py")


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
    raise NotImplementedError("compute_gae is not implemented in functions.py")
