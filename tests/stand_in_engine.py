"""Fake vLLM engines that behave as on a GPU, where sleep frees memory. On a CPU, the real engine frees nothing."""

import os
import sys
import threading
from types import SimpleNamespace
from unittest.mock import patch

import peft
import torch

import grpo
import toy
from utils.sampler import GenerationRequest, TorchSampler
from utils.tokenization import build_stop_criteria

WEIGHT_UPDATE_CALLS = ["start_weight_update", "update_weights", "finish_weight_update"]


class Engine:
    """Sample with TorchSampler, and discard the weights at sleep level 2."""

    def __init__(self, model, **options):
        self.model_directory, self.options = model, options
        self.calls, self.threads = [], {threading.get_ident()}
        self.model, self.is_awake = toy.load_model(model), True
        self.args = grpo.Args(model=model, precision="float32")
        self.stops = build_stop_criteria(self.model, grpo.load_tokenizer(self.args), ())
        Engine.last = self

    def record_call(self, name):
        self.calls.append(name)
        self.threads.add(threading.get_ident())

    def sleep(self, level):
        self.record_call("sleep")
        self.model, self.is_awake = self.model if level == 1 else None, False

    def wake_up(self):
        self.record_call("wake_up")
        self.is_awake = True

    def start_weight_update(self):
        assert self.is_awake and self.options["weight_transfer_config"] == {"backend": "inproc"}
        self.model = None

    def update_weights(self, request):
        self.record_call("update_weights")
        self.pending_weights = dict(request["update_info"]["weights"])

    def finish_weight_update(self):
        self.model = toy.load_model(self.model_directory)
        self.model.load_state_dict(self.pending_weights)

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, params, lora_request, use_tqdm):
        self.record_call("generate")
        assert self.is_awake and self.model
        model = (
            peft.PeftModel.from_pretrained(toy.load_model(self.model_directory), lora_request.path)
            if lora_request
            else None
        )
        names = ["seed", "max_tokens", "temperature", "top_p"]
        requests = [
            GenerationRequest(
                prompt["prompt_token_ids"], *map(sampling_params.get, names), top_k=sampling_params["top_k"]
            )
            for prompt, sampling_params in zip(prompts, params)
        ]
        sampler = TorchSampler(model.get_base_model() if model else self.model, self.stops, 1000, self.args)
        results = []
        for ids, logprobs in sampler.generate(requests):
            top_logprobs = [{token: SimpleNamespace(logprob=logprob)} for token, logprob in zip(ids, logprobs)]
            results.append(SimpleNamespace(outputs=[SimpleNamespace(token_ids=ids, logprobs=top_logprobs)]))
        return results


def create_lora_request(name, adapter_id, path):
    return SimpleNamespace(lora_int_id=adapter_id, path=path)


MODULES = {
    "vllm": SimpleNamespace(LLM=Engine, SamplingParams=dict),
    "vllm.lora.request": SimpleNamespace(LoRARequest=create_lora_request),
}


def install_recording_engine(script_name, log_path):
    """Make a script's VllmSampler behave as on a GPU, over an engine that logs each call and samples only EOS."""

    def record_call(name):
        with log_path.open("a") as log:
            print(name, os.getpid(), threading.get_native_id(), file=log)

    class RecordingEngine:
        def __init__(self, model, enable_sleep_mode, **_):
            record_call("may_sleep" if enable_sleep_mode else "start")

        def __getattr__(self, name):
            return lambda *_, **__: record_call(name)

        def generate(self, prompts, *_, **__):
            record_call("generate")
            output = SimpleNamespace(token_ids=[toy.EOS], logprobs=[{toy.EOS: SimpleNamespace(logprob=-1.0)}])
            return [SimpleNamespace(outputs=[output])] * len(prompts)

    script = sys.modules[script_name]
    initialize = script.VllmSampler.__init__

    def initialize_on_gpu(*arguments):
        with patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda **_: False):
            initialize(*arguments)

    script.VllmSampler.__init__ = initialize_on_gpu
    script.resolve_sampler = lambda _: "vllm"
    sys.modules.update(MODULES | {"vllm": SimpleNamespace(LLM=RecordingEngine, SamplingParams=dict)})
