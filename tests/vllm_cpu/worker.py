"""Train with real vLLM in a separate process: `worker.py SCRIPT SETTINGS_JSON [MODE]`."""

import importlib
import json
import os
import sys

import torch
import vllm

import distributed_worker
from plainrl.runs import handle_cli_errors

script, settings, mode = importlib.import_module(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
update_weights = vllm.LLM.update_weights


def erase_then_update(engine, request):
    """Sleep level 2 discards the weights on a GPU but not on a CPU, where an omitted weight would be undetected."""
    engine.apply_model(lambda model: [p.data.fill_(torch.nan) for p in model.parameters()] and None)
    if mode == ["omit_weight"]:
        weights = request["update_info"]["weights"]
        request["update_info"]["weights"] = (item for item in weights if item[0] != "model.norm.weight")
    print("reloading")
    return update_weights(engine, request)


vllm.LLM.update_weights = erase_then_update
if mode == ["skip_weight_update"]:
    vllm.LLM.start_weight_update = vllm.LLM.update_weights = vllm.LLM.finish_weight_update = lambda *_: None
if mode == ["skip_cache_reset"]:
    vllm.LLM.reset_prefix_cache = lambda *_, **__: None
if mode == ["report_cache_hits"]:
    generate = vllm.LLM.generate

    def generate_and_report(*arguments, **options):
        results = generate(*arguments, **options)
        print("cached tokens:", min(result.num_cached_tokens for result in results))
        return results

    vllm.LLM.generate = generate_and_report
if mode == ["fsdp"]:
    os.environ.update(distributed_worker.FSDP)
with handle_cli_errors():
    script.train(script.Args(**settings))
