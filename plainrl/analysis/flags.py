"""The flags that `plainrl eval` and `plainrl analyze` share. Importing this module does not import torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import arg


@dataclass(kw_only=True)
class EvaluationFlags:
    """A flag that is None takes the run's value, or else the default of the script that evaluates."""

    # Task
    dataset: Annotated[tuple[str, ...] | None, arg(aliases=["--eval-dataset"])] = None
    """built-in tasks, files or hub ids; by default the problems on which the run was evaluated"""
    prompts: Annotated[int | None, arg(aliases=["--eval-prompts"])] = None
    """evaluate at most this many problems"""
    prompt_template: Annotated[str | None, arg(aliases=["--eval-prompt-template"])] = None
    """builds the prompt from columns, as in '{prompt} Think step by step.'; '' for none"""
    prompt_column: str | None = None  # the prompt's column; '' detects it
    answer_column: str | None = None  # the answer's column; '' detects it
    system_prompt: str | None = None  # a system message for every prompt; '' for none
    chat_template: str | None = None  # a Jinja file that replaces the model's template, or none
    chat_template_kwargs: str | None = None  # arguments for the chat template, as JSON
    reward: tuple[str, ...] | None = None  # built-ins, file.py:function or models; the first defines correctness
    reward_weights: tuple[float, ...] | None = None  # each reward's weight in the sum

    # Sampling
    samples: Annotated[int | None, arg(aliases=["--eval-samples"])] = None
    """sampled completions for each problem"""
    temperature: Annotated[float | None, arg(aliases=["--eval-temperature"])] = None
    """of the samples"""
    top_p: Annotated[float | None, arg(aliases=["--eval-top-p"])] = None
    """of the samples; 1 keeps every token"""
    top_k: Annotated[int | None, arg(aliases=["--eval-top-k"])] = None
    """of the samples; 0 keeps every token"""
    max_new_tokens: Annotated[int | None, arg(aliases=["--eval-max-new-tokens"])] = None
    """longer completions, or turns of an agent, are truncated"""
    stop: tuple[str, ...] | None = None  # strings that end a completion, such as '</answer>'
    seed: int | None = None  # fixes the samples

    # Agents
    environment: str | None = None  # play this environment, as multi_turn does
    tools: tuple[str, ...] | None = None  # files whose public functions are tools, or the URLs of MCP servers
    agent: str | None = None  # FILE.py:FUNCTION, your own loop against an OpenAI-compatible endpoint
    corpus: str | None = None  # for --environment search: a JSONL file of passages
    environment_variables: tuple[str, ...] | None = None  # names of those that the environment inherits
    tool_timeout: float | None = None  # seconds for one call of the environment
    startup_timeout: float | None = None  # seconds for the environment to start
    parallel_episodes: int | None = None  # concurrent episodes
    max_turns: int | None = None  # an episode ends after this many turns
    max_prompt_tokens: int | None = None  # the token limit of an episode's first observation
    max_episode_tokens: int | None = None  # an episode's token limit

    # Speed and memory
    trust_remote_code: bool = False  # run the code that comes with the model
    precision: Literal["auto", "float32", "bfloat16", "float16"] | None = None  # auto is what the model needs
    sampler: Literal["auto", "torch", "vllm", "cuda-graph"] | None = None  # auto is vLLM on a GPU, if it is installed
    vllm_memory_fraction: float | None = None  # vLLM's fraction of GPU memory
    tensor_parallel_size: int | None = None  # processes, and so GPUs, that share one vLLM engine
    vllm_kwargs: str | None = None  # further options for vLLM's engine, as JSON
    micro_batch_tokens: int | None = None  # tokens per micro-batch; affects only memory and speed
