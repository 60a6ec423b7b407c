"""The tasks of an agent: which episodes training and evaluation play, and their limits."""

import random
from typing import Any, NamedTuple

from plainrl import InputError
from plainrl.data import ChatFormat, Prompt
from plainrl.environments import Environment
from plainrl.runs import RunDirectory
from utils.dataset import load_prompts
from utils.models import get_model_source

FIRST_TRAINING_SEED = 2**20  # lower seeds are reserved for evaluation


class Task(NamedTuple):
    seed: int
    prompt: Prompt | None = None  # its row of --dataset


class Tasks:
    """A task is a seed and, with --dataset, a row. Training never gets a held-out task."""

    def __init__(self, args: Any, tokenizer: Any, record: dict[str, Any]) -> None:
        self.seed = args.seed
        self.stream = None
        self.prompts: list[Prompt] = []
        self.held_out = [Task(seed) for seed in range(args.eval_prompts or 100)]
        if args.dataset or args.eval_dataset:
            self.stream, held_out = load_prompts(args, tokenizer, record, show_example=False)
            self.prompts = [*self.stream, *held_out]
            self.held_out = [Task(seed, prompt) for seed, prompt in enumerate(held_out)]

    def get_task(self, position: int) -> Task:
        seed = random.Random(f"{self.seed} {position}").randrange(FIRST_TRAINING_SEED, 2**31)
        return Task(seed, self.stream.get_prompt(position) if self.stream else None)


def get_default_token_limits(args: Any, game_episode_tokens: int) -> tuple[int, int, int]:
    """The limits of the first prompt, a turn and an episode. They scale down for a context under 8,192."""
    if Environment.is_game(args.environment):  # an action is only a few tokens
        return 512, 20, game_episode_tokens
    half_context = int(min(8192, get_model_source(args).context_length)) // 2
    return half_context, half_context // 8, half_context


def resolve_task_flags(args: Any, default_turns: int | None = None, game_episode_tokens: int = 256) -> None:
    """Replace the limits that are 0 by their defaults, and reject flags that the environment would ignore."""
    RunDirectory.restore_flags(args)  # a resumed run keeps its stored limits
    has_tools_or_agent = bool(vars(args).get("tools") or vars(args).get("agent"))
    args.environment = args.environment or (None if has_tools_or_agent else "calculator")
    if not (args.max_prompt_tokens and args.max_new_tokens and args.max_episode_tokens):
        prompt_tokens, turn_tokens, episode_tokens = get_default_token_limits(args, game_episode_tokens)
        args.max_prompt_tokens = args.max_prompt_tokens or prompt_tokens
        args.max_new_tokens = args.max_new_tokens or turn_tokens
        args.max_episode_tokens = args.max_episode_tokens or Environment.mark_default(episode_tokens)
    default_turns = default_turns or (10 if has_tools_or_agent else 12 if args.environment == "doors" else 3)
    args.max_turns = args.max_turns or Environment.mark_default(default_turns)
    if args.environment == "search":
        args.stop = args.stop or ("</search>", "</answer>")
    if (args.environment == "search") != bool(args.corpus):
        raise InputError("--environment search needs a --corpus, and no other environment takes one.")


def load_environment(args: Any, tokenizer: Any, tasks: Tasks, keeps_history: bool = True) -> Environment:
    """Start --environment, --tools or --agent, and validate it with one trial episode."""
    chat_format = ChatFormat(tokenizer, args.system_prompt, args.chat_template_kwargs)
    settings = (args.max_prompt_tokens, args.tool_timeout, args.corpus, args.environment_variables)
    names = ("model", "max_episode_tokens", "tools", "agent", "startup_timeout", "reward", "reward_weights")
    options = {name: value for name, value in vars(args).items() if name in names}
    options["keeps_history"] = keeps_history
    trial = tasks.get_task(0) if tasks.stream else tasks.held_out[0]  # `plainrl eval` may load no training data
    return Environment(args.environment, chat_format, tasks.prompts, trial.prompt, *settings, **options)
