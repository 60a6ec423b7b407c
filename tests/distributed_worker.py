"""One rank of a test job: `distributed_worker.py ddp|fsdp JOBS_FILE`. A job is a script's name, flags and run_dir."""

import inspect
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import PartialState
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group
from torch.distributed.tensor import DTensor

import toy
from plainrl.models import iterate_merged_weights
from supervised import dpo, reward_model, sft
from utils.sampler import TorchSampler

SCRIPTS = {toy.get_script_name(script): script for script in [*toy.SCRIPTS, *toy.VARIANTS, sft, reward_model, dpo]}
# What `accelerate launch` sets for a config of FSDP2 that has accelerate's own defaults.
FSDP = dict(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_CPU_RAM_EFFICIENT_LOADING="true")


def reduce_in_float32(*arguments, **options):
    """Wrap FSDP2's gradient reduction, and assert that its dtype is float32."""
    bound_arguments = inspect.signature(_fsdp_collectives.foreach_reduce).bind(*arguments, **options).arguments
    assert (bound_arguments["reduce_dtype"] or bound_arguments["unsharded_grads"][0].dtype) == torch.float32
    return _fsdp_collectives.foreach_reduce(*arguments, **options)


class GatheringSampler(TorchSampler):
    """A fake VllmSampler: it samples from a separate model, which it loads from `iterate_merged_weights`."""

    def create_unsharded_sampler(self):
        assert all(isinstance(p, DTensor) for p in self.model.get_decoder().layers.parameters())
        unsharded_model = toy.load_model(self.args.model)
        for weight in unsharded_model.parameters():  # frozen weights may be bfloat16, and then round differently
            weight.data = weight.data.to(self.model.dtype)
        unsharded_model.load_state_dict(dict(iterate_merged_weights(self.model)))
        return TorchSampler(unsharded_model, self.stops, self.max_length, self.args)

    def generate(self, *arguments):
        return self.create_unsharded_sampler().generate(*arguments)

    def stream(self, *arguments):  # partial rollouts
        return self.create_unsharded_sampler().stream(*arguments)


def shard_on_cpu():
    os.environ.update(FSDP)
    patch.object(_fsdp_param_group, "foreach_reduce", reduce_in_float32).start()
    for script in SCRIPTS.values():
        script.resolve_sampler = lambda _: "vllm"
        script.VllmSampler = GatheringSampler


if __name__ == "__main__":
    if sys.argv[1] == "fsdp":
        shard_on_cpu()
    for name, settings, run_directory in json.loads(Path(sys.argv[2]).read_text()):
        print("job:", run_directory, flush=True)
        if settings.get("resume"):
            toy.train(SCRIPTS[name], settings, run_directory)
        else:
            torch.save(
                toy.record_gradients(SCRIPTS[name], settings, run_directory),
                f"{run_directory}-{PartialState().process_index}.pt",
            )
        PartialState().wait_for_everyone()
    PartialState().destroy_process_group()
