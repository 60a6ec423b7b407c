"""Packed attention, the fused head and compiled layers, as far as a CPU can check them."""

from unittest.mock import patch

import pytest
import torch
from torch._subclasses import FakeTensorMode

import grpo
import toy
from hardware_checks import (
    ATTENTION_FAMILIES,
    create_branching_completions,
    measure_fused_head_errors,
    measure_packed_errors,
)
from plainrl import InputError
from plainrl.hardware import attention, compilation, compute_fused_logprobs, fused_head
from utils.packing import build_model_inputs, pack_completions
from utils.supervised import pack_pairs


@pytest.mark.parametrize("seed", range(30))
def test_packing_stores_each_prefix_once_within_the_token_limit(seed):
    completions, max_tokens = create_branching_completions(seed, count=20, max_length=8), 10 + 5 * seed
    packed_indices = []
    for [row] in pack_completions(completions, list(range(20)), max_tokens, share_prefix=True):
        prefixes = []  # for each token of the row, the tokens that it attends to
        for length, path in row.segments:
            assert path[-length:] == list(range(len(prefixes), len(prefixes) + length))
            prefixes += [tuple(row.tokens[i] for i in path[: end + 1]) for end in range(len(path) - length, len(path))]
        assert len(set(prefixes)) == len(row.tokens) and row.positions == [len(prefix) - 1 for prefix in prefixes]
        assert len(row.tokens) <= max_tokens or len(row.segments) == 1
        for i, indices in row.logit_indices.items():
            c = completions[i]
            assert [prefixes[index] for index in indices] == [(*c.prompt.ids, *c.ids[:n]) for n in range(len(c.ids))]
        packed_indices += row.logit_indices
    assert sorted(packed_indices) == list(range(20))


@pytest.mark.parametrize("share_prefix", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_pack_pairs_keeps_pairs_together_within_the_token_limit(seed, share_prefix):
    packed_indices = []
    for rows in pack_pairs(create_branching_completions(seed, count=20, max_length=8), 25 * seed, share_prefix):
        indices = sorted(i for row in rows for i in row.logit_indices)
        assert [i + 1 for i in indices[::2]] == indices[1::2] and indices[0] % 2 == 0
        assert len(rows) * max(len(row.tokens) for row in rows) <= 25 * seed or len(indices) == 2
        packed_indices += indices
    assert sorted(packed_indices) == list(range(20))


@pytest.mark.parametrize("uses_varlen", [False, True])
@pytest.mark.parametrize("family", [*ATTENTION_FAMILIES, "qwen3_moe"])
def test_packed_gradient_equals_plain_recomputation(family, uses_varlen, accelerator, tmp_path):
    args = grpo.Args(model=toy.make_model(tmp_path, family), micro_batch_tokens=150, temperature=0.7)
    with patch.object(attention, "can_use_varlen", return_value=uses_varlen):
        assert max(measure_packed_errors(args, accelerator)) < 1e-4


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize(("dtype", "temperature"), [(torch.float32, 1), (torch.float32, 0.6), (torch.bfloat16, 0.6)])
def test_fused_head_equals_autograd(dtype, temperature, with_entropy, has_bias):
    errors = measure_fused_head_errors("cpu", dtype, temperature, with_entropy, has_bias)
    assert errors[0] < 1e-5 and max(errors) < (1e-5 if dtype == torch.float32 else 1e-2)


def test_fused_head_skips_the_gradient_of_a_frozen_head():
    head, states = torch.nn.Linear(8, 16).requires_grad_(False), torch.randn(4, 8, requires_grad=True)
    with patch.object(fused_head, "multiply_transposed", wraps=fused_head.multiply_transposed) as multiply:
        compute_fused_logprobs(states, head, torch.arange(4), 1.0, False)[0].sum().backward()
    assert multiply.call_count == 2 and states.grad.any()


@pytest.fixture
def traced_graphs(monkeypatch):
    """Make torch.compile trace without generating code, and collect its graphs."""
    graphs, compile_function = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_function(function, backend=record_graph))
    yield graphs
    compilation.get_compiled_forward.cache_clear()
    fused_head.compile_kernel.cache_clear()
    torch._dynamo.reset()


def test_compile_keeps_the_gradient_and_does_not_recompile_for_new_lengths(traced_graphs, accelerator, task):
    args = grpo.Args(model=task["model"], micro_batch_tokens=150, compile=True, gradient_checkpointing=True)
    graph_counts = []
    for seed in range(4):
        assert max(measure_packed_errors(args, accelerator, seed)) < 1e-4
        graph_counts.append(len(traced_graphs))
    assert graph_counts[-1] == graph_counts[1] > 0


@pytest.mark.slow
def test_compile_keeps_the_gradients_of_lora_and_the_critic(traced_graphs, task, tmp_path):
    task = task | dict(lora_rank=2, steps=1, num_minibatches=2)
    expected = toy.record_gradients(toy.ppo, task, tmp_path / "plain", share_prefix=False)
    toy.assert_same_gradients(toy.record_gradients(toy.ppo, task, tmp_path / "compiled", compile=True), expected)
    assert traced_graphs


@pytest.mark.parametrize(("window", "window_size"), [(None, (-1, 0)), (4, (3, 0))])
def test_varlen_arguments_are_valid_for_cuda_tensors(window, window_size):
    layout = attention.build_varlen_layout([(3, [0, 1, 2]), (2, [0, 1, 3, 4])], torch.device("cpu"))
    assert layout.query_offsets.tolist() == [0, 3, 5] and layout.key_offsets.tolist() == [0, 3, 7]
    with FakeTensorMode(), patch.object(attention, "varlen_attn", wraps=attention.varlen_attn) as kernel:
        layout = attention.VarlenLayout(*(torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in layout[:3]), 4)
        query, key = (torch.empty(1, heads, 5, 16, dtype=torch.bfloat16, device="cuda") for heads in (4, 2))
        output = attention.compute_packed_attention(query, key, key, layout, 0.25, window)
    assert output.shape == (1, 5, 4, 16) and output.is_cuda and kernel.call_args.kwargs["window_size"] == window_size
    assert [t.dtype for t in kernel.call_args.args[:5]] == [torch.bfloat16] * 3 + [torch.int32] * 2


def test_head_multiplies_16_bit_cuda_tensors_to_float32():
    with FakeTensorMode():
        states, weight = (torch.empty(rows, 8, dtype=torch.bfloat16, device="cuda") for rows in (3, 16))
        logits = fused_head.multiply_transposed(states, weight, torch.float32)
    assert (logits.shape, logits.dtype, logits.device.type) == ((3, 16), torch.float32, "cuda")


def test_model_that_drops_the_packed_layout_raises_input_error(task, accelerator):
    model = grpo.load_model(grpo.Args(model=task["model"]), trainable=True)
    [rows] = pack_completions(create_branching_completions(0), [0, 1], 1000, share_prefix=True)
    inputs = build_model_inputs(rows)
    del inputs["packed_layout"]
    with pytest.raises(InputError, match="no-share-prefix"):
        model(**inputs)
