"""A vLLM plugin that implements the CPU backend's kernels in torch, so that the official wheel runs without a GPU.

It replaces private names of vLLM 0.36, and has no sliding window, soft-capping or recurrent layers. It is for tests.
"""

from itertools import pairwise

import torch


def iterate_requests(state_indices, query_starts):
    """Yield each request's batch row, its index in the runner's state, and the range of its scheduled tokens."""
    for row, (index, (start, end)) in enumerate(zip(state_indices.tolist(), pairwise(query_starts.tolist()))):
        yield row, index, start, end


def prepare_prefill_inputs(input_ids, _, state_indices, query_starts, token_ids, prompt_lengths, computed_counts):
    for _, index, start, end in iterate_requests(state_indices, query_starts):
        if computed_counts[index] < prompt_lengths[index]:
            input_ids[start:end] = token_ids[index, computed_counts[index] :][: end - start]


def prepare_positions(state_indices, query_starts, computed_counts, positions, sequence_lengths):
    sequence_lengths.zero_()
    for row, index, start, end in iterate_requests(state_indices, query_starts):
        positions[start:end] = computed_counts[index] + torch.arange(end - start)
        sequence_lengths[row] = computed_counts[index] + end - start


def insert_sampled_tokens(input_ids, state_indices, last_tokens, query_starts, sequence_lengths, prompt_lengths, *_):
    for row, index, _, end in iterate_requests(state_indices, query_starts):
        if sequence_lengths[row] > prompt_lengths[index]:
            input_ids[end - 1] = last_tokens[index].item()
    return query_starts[1 : len(state_indices) + 1].long() - 1


def update_states(state_indices, computed_counts, last_tokens, _, sampled, sampled_counts, *rest):
    _, query_starts, token_ids, total_lengths = rest
    for row, index, start, end in iterate_requests(state_indices, query_starts):
        if index >= 0:
            computed_counts[index] += end - start
            if sampled_counts[row]:
                last_tokens[index] = token_ids[index, total_lengths[index]] = sampled[row, 0].item()
                total_lengths[index] += 1


def gather_block_table(block_table, output, state_indices, *_):
    output[: len(state_indices)] = block_table[state_indices]


def compute_slots(block_table, slots, state_indices, query_starts, positions, block_size, _, padding_slot):
    slots.fill_(padding_slot)
    for _, index, start, end in iterate_requests(state_indices, query_starts):
        blocks = block_table[index, positions[start:end] // block_size]
        slots[start:end] = blocks * block_size + positions[start:end] % block_size


def sample_tokens(logits, state_indices, temperatures, seeds, positions, *_):
    """The logits are already divided by the temperature. The noise depends on the seed and the position alone."""
    scores = logits.to(torch.float64, copy=True)
    for row, (index, position) in enumerate(zip(state_indices.tolist(), positions.tolist())):
        if temperatures[index]:
            generator = torch.Generator().manual_seed(hash((seeds[index].item(), position)))
            scores[row] -= torch.empty_like(scores[row]).exponential_(generator=generator).log()
    return scores.argmax(1)


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    blocks, offsets = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = keys[: len(slots)], values[: len(slots)]


def compute_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["sliding_window"] == -1 and not options["softcap"], "sliding_window and softcap are not implemented"
    for blocks, length, (start, end) in zip(block_table, seq_lens.tolist(), pairwise(query_start_loc.tolist())):
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def compute_experts(output, states, gate_up_weights, down_weights, _, __, routing_weights, expert_ids, *___):
    """SwiGLU experts without biases."""
    gate, up = torch.einsum("tkoi,ti->tko", gate_up_weights[expert_ids], states).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up * routing_weights[..., None].to(states.dtype)
    output.copy_(torch.einsum("tkoi,tki->to", down_weights[expert_ids], hidden))


def register_kernels():
    from vllm import _cpu_ops
    from vllm.model_executor.custom_op import CustomOp
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    vars(_cpu_ops).update(
        prepare_prefill_inputs_cpu=prepare_prefill_inputs,
        prepare_pos_seq_lens_cpu=prepare_positions,
        combine_sampled_and_draft_tokens_cpu=insert_sampled_tokens,
        post_update_cpu=update_states,
        gather_block_table_cpu=gather_block_table,
        compute_slot_mapping_cpu=compute_slots,
        gumbel_sample_cpu=sample_tokens,
        cpu_attn_reshape_and_cache=write_cache,
        cpu_attention_with_kv_cache=compute_attention,
        cpu_attn_get_scheduler_metadata=lambda **_: None,
    )
    vars(torch.ops._C).update(
        init_cpu_memory_env=lambda _: None,
        prepack_moe_weight=lambda weight, output, _: output.copy_(weight),
        cpu_fused_moe=compute_experts,
        gelu_new=None,  # looked up, but never called
    )
    CustomOp.enabled = classmethod(lambda _: False)  # selects each layer's torch implementation
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)  # x86 requires triton-cpu
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: True)
