"""The grader: one test for each function of functions.py. Every expected value can be computed by hand."""

import math
from collections.abc import Callable
from typing import Any

import functions
import pytest
import torch
from torch import Tensor, tensor

MASK = tensor([[1.0, 1, 1], [1, 1, 0]])  # two completions, of three and two tokens
MISSING_MASK = "Missing mask: the result must be 0 at the padding."


def require(condition: Any, message: str) -> None:
    if not condition:
        pytest.fail(message, pytrace=False)


def is_close(actual: Tensor, expected: Any) -> bool:
    return torch.allclose(actual.detach().float(), torch.as_tensor(expected).float(), atol=1e-4)


def call_function(function: Callable[..., Tensor], shape: tuple[int, ...], *arguments: Any) -> Tensor:
    """Call `function` on copies of `arguments`, and check that it returns a tensor of `shape` and modifies nothing."""
    copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
    try:
        result = function(*copies)
    except NotImplementedError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    except RuntimeError as error:
        if "must match the size" in str(error):
            error.add_note("Shapes do not broadcast. x[:, None] turns [N] into [N, 1], and keepdim=True keeps an axis.")
        raise
    require(isinstance(result, Tensor), f"Wrong type: expected a tensor, got {type(result).__name__}.")
    require(result.shape == shape, f"Wrong shape: expected {list(shape)}, got {list(result.shape)}.")
    is_unchanged = all(torch.equal(a, b) for a, b in zip(arguments, copies) if isinstance(a, Tensor))
    require(is_unchanged, "An argument was modified in place. Write x = x * y instead of x *= y.")
    return result


def check_values(actual: Tensor, expected: Any, mistakes: dict[str, Any], label: str = "result") -> None:
    """Fail unless `actual` equals `expected`. `mistakes` maps a message to the values that its mistake produces."""
    if is_close(actual, expected):
        return
    mistakes = mistakes | {"Wrong sign.": -tensor(expected)}
    message = next((message for message, values in mistakes.items() if is_close(actual, values)), "Wrong values.")
    expected_values = tensor(expected, dtype=torch.float32)
    pytest.fail(f"{message}\nExpected {label}:\n{expected_values}\nActual:\n{actual.detach()}", pytrace=False)


def check_gradients(result: Tensor, variable: Tensor, expected: Any, **constants: Tensor) -> None:
    """Check the gradient of `result.sum()`: it is `expected` for `variable`, and none of it flows to `constants`."""
    missing = "Missing gradient: detach(), item(), no_grad() or torch.tensor() disconnects the result from its input."
    require(result.requires_grad, missing)
    result.sum().backward()
    for name, constant in constants.items():
        require(constant.grad is None or not constant.grad.any(), f"Missing detach: `{name}` receives a gradient.")
    require(variable.grad is not None, missing)
    assert variable.grad is not None
    if expected is not None:
        check_values(variable.grad, expected, {}, label="gradient")


def test_1_compute_token_logprobs() -> None:
    probabilities = tensor(  # P = 2, T = 3 and V = 3
        [
            [[0.2, 0.3, 0.5], [0.1, 0.6, 0.3], [0.7, 0.2, 0.1], [0.25, 0.35, 0.4], [0.45, 0.5, 0.05]],
            [[0.3, 0.3, 0.4], [0.8, 0.15, 0.05], [0.1, 0.35, 0.55], [0.2, 0.2, 0.6], [0.9, 0.05, 0.05]],
        ]
    )
    logits = (probabilities.log() + 2).requires_grad_()
    ids = tensor([[0, 2, 1, 0, 2], [1, 1, 0, 2, 0]])
    result = call_function(functions.compute_token_logprobs, (2, 3), logits, ids, MASK)
    require(result[1, 2] == 0, MISSING_MASK)

    def to_logprobs(token_probabilities: list[list[float]]) -> Tensor:
        return tensor(token_probabilities).log()

    expected = to_logprobs([[0.6, 0.7, 0.4], [0.8, 0.55, 1]])
    mistakes = {
        "Off-by-one shift: the logits are one position late. Token i is predicted by the logits at i - 1.": (
            to_logprobs([[0.2, 0.25, 0.05], [0.1, 0.6, 1]])
        ),
        "Off-by-one shift: the logits are one position early. Token i is predicted by the logits at i - 1.": (
            to_logprobs([[0.3, 0.1, 0.1], [0.3, 0.05, 1]])
        ),
        "Off-by-one shift: the result starts at the prompt's last token, not at the completion's first.": (
            to_logprobs([[0.5, 0.6, 0.7], [0.3, 0.8, 1]])
        ),
        "Missing normalisation: these are logits. Apply log_softmax over the vocabulary.": (expected + 2) * MASK,
        "Missing logarithm: these are probabilities.": expected.exp() * MASK,
    }
    check_values(result, expected.tolist(), mistakes)
    check_gradients(result, logits, expected=None)

    result = call_function(functions.compute_token_logprobs, (2, 3), 200 * logits, ids, MASK)
    require(result.isfinite().all(), "Underflow or overflow with large logits: use log_softmax, not softmax and log.")
    result = call_function(functions.compute_token_logprobs, (2, 2), logits, ids, MASK[:, 1:])
    require(is_close(result, expected[:, 1:]), "Wrong values for P = 3 and T = 2: derive both from the shapes.")


def test_2_compute_reinforce_loss() -> None:
    logprobs = tensor([[-1, -2, -3], [-0.5, -4, -6]], requires_grad=True)
    advantages = tensor([2.0, -1], requires_grad=True)
    result = call_function(functions.compute_reinforce_loss, (2, 3), logprobs, advantages, MASK)
    require(result[1, 2] == 0, MISSING_MASK)
    check_values(result, [[2, 4, 6], [-0.5, -4, 0]], {})
    check_gradients(result, logprobs, [[-2, -2, -2], [1, 1, 0]], advantages=advantages)


def check_groups_are_independent(function: Callable[[Tensor], Tensor]) -> None:
    first = call_function(function, (2, 3), tensor([[1.0, 0, 2], [4, 4, 7]]))
    second = call_function(function, (2, 3), tensor([[1.0, 0, 2], [9, 0, 30]]))
    require(is_close(first[0], second[0]), "Wrong axis: one prompt's result depends on another prompt's rewards.")


def test_3_subtract_baseline() -> None:
    check_groups_are_independent(functions.subtract_baseline)
    result = call_function(functions.subtract_baseline, (2, 3), tensor([[1.0, 0, 2], [4, 4, 7]]))
    mistakes = {
        "The baseline includes the completion's own reward.": [[0, -1, 1], [-1, -1, 2]],
        "This is the baseline itself: subtract it from the rewards.": [[1, 1.5, 0.5], [5.5, 5.5, 4]],
        "The baseline divides by G, but it is a mean of G - 1 rewards.": [[1 / 3, -1, 5 / 3], [1 / 3, 1 / 3, 13 / 3]],
    }
    check_values(result, [[0, -1.5, 1.5], [-1.5, -1.5, 3]], mistakes)
    result = call_function(functions.subtract_baseline, (1, 4), tensor([[3.0, 0, 0, 0]]))
    check_values(result, [[3, -1, -1, -1]], {}, label="result for G = 4")


def test_4_compute_group_advantages() -> None:
    check_groups_are_independent(functions.compute_group_advantages)
    result = call_function(functions.compute_group_advantages, (2, 3), tensor([[1.0, 0, 2], [2, 2, 8]]))
    centred = tensor([[0.0, -1, 1], [-2, -2, 4]])
    variances = tensor([[1.0], [12]])
    mistakes = {
        "Missing division by the standard deviation.": centred,
        "The divisor is the variance, not the standard deviation.": centred / variances,
        "The std is the population's: its variance divides by G, not G - 1.": centred / (variances * 2 / 3).sqrt(),
    }
    check_values(result, (centred / variances.sqrt()).tolist(), mistakes)
    result = call_function(functions.compute_group_advantages, (1, 4), torch.ones(1, 4))
    require(is_close(result, 0), "Missing epsilon: a group of equal rewards must give 0, and not 0 / 0.")
    result = call_function(functions.compute_group_advantages, (1, 3), tensor([[0, 0.001, 0.002]]))
    require(is_close(result, [[-0.999, 0, 0.999]]), "Wrong epsilon: add 1e-6 to the std, after the square root.")


def test_5_compute_clipped_loss() -> None:
    ratios = tensor([[0.5, 1.1, 1.5, 1], [0.5, 0.9, 1.5, 3]])
    mask = tensor([[1.0, 1, 1, 1], [1, 1, 1, 0]])
    old_logprobs = torch.full((2, 4), -2.0, requires_grad=True)
    logprobs = (ratios.log() - 2).requires_grad_()
    advantages = tensor([2.0, -1], requires_grad=True)
    result = call_function(functions.compute_clipped_loss, (2, 4), logprobs, old_logprobs, advantages, mask, 0.2)
    require(result[1, 3] == 0, MISSING_MASK)
    unclipped = [[-1, -2.2, -3, -2], [0.5, 0.9, 1.5, 0]]
    mistakes = {
        "Missing clip: the ratio is never clamped.": unclipped,
        "Missing minimum: only the clamped term is used.": [[-1.6, -2.2, -2.4, -2], [0.8, 0.9, 1.2, 0]],
        "Minimum and maximum are swapped: -min(a, b) is max(-a, -b).": [[-1.6, -2.2, -3, -2], [0.5, 0.9, 1.2, 0]],
        "The minimum is taken before multiplying by the advantage, which is wrong for a negative advantage.": (
            [[-1, -2.2, -2.4, -2], [0.5, 0.9, 1.2, 0]]
        ),
        "The ratio is inverted: it is current over old.": [[-2.4, -2 / 1.1, -2 / 1.5, -2], [2, 1 / 0.9, 0.8, 0]],
    }
    check_values(result, [[-1, -2.2, -2.4, -2], [0.8, 0.9, 1.5, 0]], mistakes)
    gradient = [[-1, -2.2, 0, -2], [0, 0.9, 1.5, 0]]
    check_gradients(result, logprobs, gradient, old_logprobs=old_logprobs, advantages=advantages)
    result = call_function(functions.compute_clipped_loss, (2, 4), logprobs, old_logprobs, advantages, mask, math.inf)
    check_values(result, unclipped, {}, label="result for clip = inf")


def test_6_estimate_kl() -> None:
    values = {
        "k1": [[0.6931, -1.3863, 0], [-0.6931, 1.3863, 0]],
        "k2": [[0.2402, 0.9609, 0], [0.2402, 0.9609, 0]],
        "k3": [[0.1931, 1.6137, 0], [0.3069, 0.6363, 0]],
    }
    gradients = {"k1": MASK.tolist(), "k2": values["k1"], "k3": [[0.5, -3, 0], [-1, 0.75, 0]]}
    for estimator, expected in values.items():
        logprobs = tensor([[0.5, 0.2, 0.4], [0.1, 0.4, 0.5]]).log().requires_grad_()
        ref_logprobs = tensor([[0.25, 0.8, 0.4], [0.2, 0.1, 0.1]]).log().requires_grad_()
        result = call_function(functions.estimate_kl, (2, 3), logprobs, ref_logprobs, MASK, estimator)
        require(result[1, 2] == 0, f"Missing mask: {estimator} must be 0 at the padding.")
        # Swapping the two models inverts each ratio, and the second row's ratios are the inverses of the first's.
        mistakes = {"The direction is reversed: d is reference minus policy, and k1 is -d.": expected[::-1]}
        mistakes["Missing factor of 1/2."] = (2 * tensor(expected)).tolist()
        mistakes["Wrong sign of the last term: k3 subtracts d."] = [[-1.1931, 4.3863, 0], [1.6931, -2.1363, 0]]
        check_values(result, expected, mistakes, label=estimator)
        check_gradients(result, logprobs, gradients[estimator], ref_logprobs=ref_logprobs)


def test_7_aggregate_loss() -> None:
    batch_mask = tensor([[1.0, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 1]])
    losses = tensor([[1.0, 2, 3, 0], [4, 0, 0, 0], [5, 7, 6, 6]])

    def aggregate_rows(token_losses: Tensor, rows: slice, mode: str) -> Tensor:
        return call_function(functions.aggregate_loss, (), token_losses[rows], batch_mask[rows], batch_mask, mode, 5)

    means = {"sequence": (2 + 4 + 6) / 3, "token": 34 / 8, "constant": 34 / 15}
    for mode, expected in means.items():
        result = aggregate_rows(losses, slice(None), mode)
        padded_result = aggregate_rows(losses + 9 * (1 - batch_mask), slice(None), mode)
        require(is_close(padded_result, result), f"Missing mask: losses at the padding change the {mode} loss.")
        mistakes = {f"This is the {other} loss.": value for other, value in means.items()}
        mistakes["The denominator uses the padded length T."] = 34 / 12
        check_values(result, expected, mistakes, label=f"{mode} loss")

        parts = [aggregate_rows(losses, rows, mode).item() for rows in (slice(0, 2), slice(2, 3))]
        require(
            math.isclose(sum(parts), expected, abs_tol=1e-4),
            f"Mean over micro-batches: they give {parts[0]:.4f} and {parts[1]:.4f}, which must sum to the batch's "
            f"{mode} loss, {expected:.4f}. Take the batch's counts from batch_mask, not from mask.",
        )
        variable = losses.clone().requires_grad_()
        check_gradients(aggregate_rows(variable, slice(None), mode), variable, expected=None)


def test_8_compute_gae() -> None:
    rewards = tensor([[0.0, 1, 6], [1, 2, 0]])
    values = tensor([[1.0, 2, 4], [3, 1, 0]], requires_grad=True)
    padding = 7 * (1 - MASK)

    def compute_result(rewards: Tensor, values: Tensor) -> Tensor:
        return call_function(functions.compute_gae, (2, 3), rewards, values, MASK, 0.5, 0.8)

    result = compute_result(rewards, values)
    for name, arguments in {"rewards": (rewards + padding, values), "values": (rewards, values + padding)}.items():
        require(
            is_close(compute_result(*arguments), result), f"Missing mask: `{name}` at the padding change the result."
        )
    mistakes = {
        "Off-by-one shift: delta[t] discounts values[t + 1], not values[t].": [[0.14, 1.6, 4], [0.1, 1.5, 0]],
        "Missing recursion: this is delta alone.": [[0, 1, 2], [-1.5, 1, 0]],
        "Missing gae_lambda in the recursion.": [[1, 2, 2], [-1, 1, 0]],
        "Missing gamma in the recursion.": [[2.08, 2.6, 2], [-0.7, 1, 0]],
        "Wrong loop order: result[t] needs result[t + 1], so start from the last token.": [[0.4, 1.8, 2], [-1.1, 1, 0]],
        "These are the returns: the advantage does not add the values back.": [[1.72, 3.8, 6], [1.9, 2, 0]],
    }
    check_values(result, [[0.72, 1.8, 2], [-1.1, 1, 0]], mistakes)
    require(not result.requires_grad, "Missing detach: `values` receives a gradient.")
