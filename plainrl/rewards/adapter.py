"""Call a reward function, in TRL's convention or in verl's."""

import asyncio
import copy
import inspect
import reprlib
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from plainrl.data.prompt import Prompt
from plainrl.data.rows import ORIGINAL_COLUMNS, Row
from plainrl.errors import InputError

TRL_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
VERL_ARGUMENTS = {"data_source", "solution_str", "ground_truth", "extra_info"}
VERL_BATCH_ARGUMENTS = {name + "s" for name in VERL_ARGUMENTS}
ANSWER_ARGUMENTS = {"extracted_answer", "raw_answer"}
OPTIONAL_ARGUMENTS = {"opens_thinking", "groups", "rows", *ANSWER_ARGUMENTS}  # only for a function that declares them


@dataclass
class TrainerState:
    """The progress fields of TRL's `trainer_state`."""

    global_step: int = 0
    max_steps: int = 1


class MessageText(str):
    """A string that is also indexable as a list of one message, since open-r1 reads completion[0]["content"]."""

    message: Row

    def __getitem__(self, key: Any) -> Any:
        if key in (0, -1):
            return create_message_text(str(self)[key] if self else "", self.message)
        return self.message[key] if isinstance(key, str) else str(self)[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def create_message_text(content: str, message: Row) -> MessageText:
    text = MessageText(content)
    text.message = message
    return text


class RewardAdapter:
    """Detect a function's convention from its parameter names, and pass only the arguments that it accepts."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        path: Path | None,
        prompts: list[Prompt],
        is_trusted: bool = False,
    ) -> None:
        self.name, self.function, self.path = name, function, path
        self.is_trusted = is_trusted  # a built-in: it never mutates its arguments, and reports its own errors
        self.state = TrainerState()
        with report_reward_errors(name, path):
            parameters = inspect.signature(function).parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.has_var_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.columns = {key for prompt in prompts for key in get_columns(prompt)} - {"prompt"}
        self.is_verl = not self.defaults.keys().isdisjoint(["solution_str", "solution_strs"])
        self.validate_columns(prompts)

    def validate_columns(self, prompts: list[Prompt]) -> None:
        required = {name for name, default in self.defaults.items() if default is inspect.Parameter.empty}
        verl_names = VERL_ARGUMENTS if "solution_str" in self.defaults else VERL_BATCH_ARGUMENTS
        required -= OPTIONAL_ARGUMENTS - ANSWER_ARGUMENTS | (verl_names if self.is_verl else TRL_ARGUMENTS)
        for source in dict.fromkeys(prompt.source for prompt in prompts):
            rows = [get_columns(prompt) for prompt in prompts if prompt.source == source]
            present = {key for row in rows for key in row if row[key] is not None}
            derived = ANSWER_ARGUMENTS.difference(*rows) if "answer" in present else set()
            if missing := required - present - derived:
                raise InputError(
                    f"the reward {self.name} takes {', '.join(sorted(missing))}, but the columns of {source} are: "
                    f"{', '.join(sorted(present))}. A reward is f(prompts, completions, completion_ids, **columns) or "
                    "f(data_source, solution_str, ground_truth, extra_info); NAME@SOURCE limits it to one dataset"
                )
        # verl passes no columns, so a default such as `score=1.0` is a constant that a column must not override.
        constants = {name for name, default in self.defaults.items() if isinstance(default, str | float | int)}
        if self.is_verl and (conflicts := constants & self.columns - verl_names - {"answer"}):
            hint = "remove the default to receive the column, or rename the parameter to keep the default"
            raise InputError(
                f"the reward {self.name} has a default for {min(conflicts)!r}, which is also a column; {hint}"
            )

    def validate_rows(self, metric_name: str, prompts: list[Prompt]) -> None:
        """Call the optional `function.validate_rows(rows)` on each dataset. It raises ValueError with the reason."""
        validate = getattr(self.function, "validate_rows", None)
        if validate is None:
            return
        for source in dict.fromkeys(prompt.source for prompt in prompts):
            rows = [get_reward_row(prompt) for prompt in prompts if prompt.source == source]
            with nullcontext() if self.is_trusted else report_reward_errors(self.name, self.path):
                try:
                    result = validate(rows if self.is_trusted else copy.deepcopy(rows))
                    if inspect.isawaitable(result):
                        run_awaitables([result])
                    continue
                except ValueError as error:
                    reason = str(error)
            raise InputError(f"in {source}, the {metric_name} reward {reason}")

    def __call__(self, prompts: list[Prompt], texts: list[str], ids: list[list[int]], groups: list[int]) -> list[Any]:
        build_arguments = build_verl_arguments if self.is_verl else build_trl_arguments
        rows = [
            self.build_row_arguments(p, group) | build_arguments(p, text)
            for p, text, group in zip(prompts, texts, groups)
        ]
        if "solution_str" in self.defaults:
            return self.call_function(rows)
        logged_extras: list[Row] = [{} for _ in texts]

        def log_extra(column: str, values: Iterable[Any]) -> None:
            for extras, value in zip(logged_extras, values):
                extras[column] = value

        def log_metric(name: str, value: float) -> None:
            log_extra(name, [value] * len(logged_extras))

        batch_arguments: Row = {name: [row[name] for row in rows] for name in rows[0]}
        if self.is_verl:
            batch_arguments |= {name + "s": batch_arguments.pop(name) for name in VERL_ARGUMENTS}
        else:
            batch_arguments.update(
                completion_ids=ids, trainer_state=self.state, log_metric=log_metric, log_extra=log_extra
            )
        [results] = self.call_function([batch_arguments])
        results = results.tolist() if hasattr(results, "tolist") else results  # an array or a tensor
        if not isinstance(results, list | tuple) or len(results) != len(texts):
            actual = f"{len(results)} scores" if isinstance(results, list | tuple) else reprlib.repr(results)
            raise InputError(
                f"the reward {self.name} returned {actual} for {len(texts)} completions; expected one each"
            )
        return [
            extras | (result if isinstance(result, dict) else {"score": result})
            for result, extras in zip(results, logged_extras)
        ]

    def build_row_arguments(self, prompt: Prompt, group: int) -> Row:
        columns = get_columns(prompt)
        optional_values = {"opens_thinking": prompt.opens_thinking, "groups": group, "rows": get_reward_row(prompt)}
        optional_values["extracted_answer"] = prompt.row.get("answer")
        optional_values["raw_answer"] = columns.get("raw_answer", columns.get("answer"))
        names = self.columns if self.has_var_keyword else self.columns & self.defaults.keys()
        available = OPTIONAL_ARGUMENTS if self.is_trusted else OPTIONAL_ARGUMENTS - self.columns | {"raw_answer"}
        requested = available & self.defaults.keys()
        return {name: columns.get(name) for name in names} | {name: optional_values[name] for name in requested}

    def call_function(self, calls: list[Row]) -> list[Any]:
        """Pass deep copies, so a function that mutates its arguments cannot change the dataset or the sampled ids."""
        accepted = [{key: call[key] for key in call if self.has_var_keyword or key in self.defaults} for call in calls]
        if self.is_trusted:
            return [self.function(**arguments) for arguments in accepted]
        with report_reward_errors(self.name, self.path):
            results = [self.function(**copy.deepcopy(arguments)) for arguments in accepted]
            return run_awaitables(results) if inspect.isawaitable(results[0]) else results


def get_columns(prompt: Prompt) -> Row:
    """Each column as the file has it, and the columns that loading added. `prompt` is the built prompt."""
    columns = prompt.row | prompt.row.get(ORIGINAL_COLUMNS, {}) | {"prompt": prompt.row.get("prompt")}
    columns.pop(ORIGINAL_COLUMNS, None)
    return columns


def get_reward_row(prompt: Prompt) -> Row:
    """The row that a reward receives. A built-in task's row has its verifier as `task_verifier`."""
    return prompt.row | {"task_verifier": prompt.verify} if prompt.verify else prompt.row


def build_trl_arguments(prompt: Prompt, completion: str) -> Row:
    question, assistant_message = prompt.row["prompt"], {"role": "assistant", "content": completion}
    if not isinstance(question, str):
        return {"prompts": question, "completions": [assistant_message]}
    user_message = {"role": "user", "content": question}
    return {
        "prompts": create_message_text(question, user_message),
        "completions": create_message_text(completion, assistant_message),
    }


def build_verl_arguments(prompt: Prompt, completion: str) -> Row:
    row = get_columns(prompt)
    ground_truth = prompt.row.get(ORIGINAL_COLUMNS, {}).get("ground_truth", prompt.row.get("answer"))
    reward_model = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
    return {
        "prompt": row["prompt"],
        "data_source": row.get("data_source") or prompt.source,
        "solution_str": completion,
        "ground_truth": reward_model.get("ground_truth", ground_truth),
        "extra_info": row.get("extra_info") or row,
    }


@contextmanager
def report_reward_errors(name: str, path: Path | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:  # from a library class that the user's file calls
        raise InputError(f"in the reward {name}, {error}") from error
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"the reward {name} raised {reason}{location}") from error


@cache
def get_event_loop() -> asyncio.AbstractEventLoop:
    """The process's single event loop. An async client is bound to the loop that it first ran on."""
    return asyncio.new_event_loop()


def run_awaitables(awaitables: list[Awaitable[Any]]) -> list[Any]:
    """Return the results. If this thread already runs an event loop, as in a notebook, use a second thread."""

    async def gather_results() -> list[Any]:
        return await asyncio.gather(*awaitables)

    loop = get_event_loop()
    task = loop.create_task(gather_results())
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return loop.run_until_complete(task)
    with ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # so that KeyboardInterrupt cancels the task
