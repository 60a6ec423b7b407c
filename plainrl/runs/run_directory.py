"""The run directory: the interface through which the training loop resumes, logs and saves."""

import math
import os
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from filelock import FileLock

from plainrl.data.generated import GeneratedRows
from plainrl.distributed import run_on_main_process
from plainrl.errors import InputError, log_message
from plainrl.hardware.devices import describe_devices, get_compute_dtype
from plainrl.hardware.kernels import MATMUL_BACKEND_ENV_VAR, get_matmul_backend
from plainrl.models.end_of_turn import validate_frozen_head
from plainrl.runs import config, logs
from plainrl.runs.alerts import Alerts
from plainrl.runs.checkpoints import Checkpoint, Checkpointable, find_checkpoint
from plainrl.runs.digests import UNKNOWN_DIGEST, compute_digests, drop_unused_library_modules
from plainrl.runs.error_handling import CLEANUP_STACK
from plainrl.runs.evaluation_flags import get_selection_score
from plainrl.runs.forks import FORK_REQUEST, adapt_parent_state
from plainrl.runs.history import record_trained_fingerprints, reset_best_model, save_script_copy, update_history
from plainrl.runs.judge_settings import get_judge_settings, restore_judge_env_vars
from plainrl.runs.migration import migrate_checkpoint_state, migrate_config
from plainrl.runs.opening import LOCK_FILE, acquire_lock, read_stored_config, validate_resume
from plainrl.runs.precision import resolve_auto_precision
from plainrl.runs.progress import ProgressReporter, get_peak_memory_bytes, record_learning_rate
from plainrl.runs.python_objects import compute_object_digest, find_python_objects, get_object_source
from plainrl.runs.samples import write_evaluation_samples, write_training_samples
from plainrl.runs.saved_models import read_best_record, save_model, save_models, write_model_cards
from plainrl.runs.signals import REQUEUE_EXIT_STATUS, STOP_SIGNAL_HANDLER
from plainrl.runs.source_files import is_stored_script, read_source_files, write_source_files
from plainrl.runs.stored_flags import restore_flags
from plainrl.runs.tracking import Tracker, check_wandb_login
from plainrl.runs.validation import INIT_ONLY_FLAGS


class RunArgs(config.Dataclass, Protocol):
    model: str
    precision: Any
    seed: int
    steps: int
    lora_rank: int
    eval_every: int
    save_every: int
    keep_models: bool
    log_samples: int
    run_dir: str | None
    resume: bool
    track: bool
    exp_name: str


class RunDirectory[Args: RunArgs]:
    """Every rank reads the directory, and only the main process writes. A resume restores the contents of `state`.

    `args` is the run's own copy of the flags. The loop may change it, and a resume restores those changes.
    """

    generated_token_count: ClassVar[int] = 0  # by this process's samplers, since the current step began

    def __init__(self, args: Args, script: Path) -> None:
        if args.resume and not args.run_dir:
            raise InputError("--resume needs --run-dir, the directory of the run.")
        self.args = replace(args)
        self.script = script
        self.is_main_process = PartialState().is_main_process
        json_flags = config.to_json_flags(vars(self.args))
        self.task = json_flags.get("dataset") or [json_flags.get("environment") or json_flags.get("agent") or ""]
        name = f"{args.exp_name}__{Path(self.task[0].replace(':', '_')).stem}__{args.seed}"
        self.directory = Path(
            args.run_dir or run_on_main_process(lambda: f"runs/{name}__{datetime.now():%Y%m%d-%H%M%S-%f}")
        )
        self.checkpoint = Checkpoint(self.directory)
        self.lock = FileLock(self.directory.resolve() / LOCK_FILE, timeout=0.1, thread_local=False)
        CLEANUP_STACK.callback(self.lock.release, force=True)

        self.fork = FORK_REQUEST.get()
        self.config = self.stored_config = run_on_main_process(partial(read_stored_config, self))
        if fork := self.fork:
            parent = fork.parent_directory
            self.config = run_on_main_process(lambda: migrate_config(parent, config.read_config(parent)))
        restore_judge_env_vars(self.config.get("args", {}))
        self.command_flags = config.to_json_flags(vars(self.args))  # before the loop changes any
        self.command_flags |= get_judge_settings(vars(self.args))
        self.state: dict[str, Any] = {"step": 0, "position": 0}
        if fork:
            run_on_main_process(lambda: find_checkpoint(fork.parent_directory, fork.step))
            self.config = fork.build_config(self.config, self.directory, self.get_default_flags(), self.command_flags)
        else:
            validate_resume(self)
        # Every process uses one backend, and a resumed run uses the one that it started with.
        self.matmul_backend = self.config.get("matmul_backend") or run_on_main_process(get_matmul_backend)
        os.environ[MATMUL_BACKEND_ENV_VAR] = self.matmul_backend
        if args.precision == "auto":
            self.args.precision = run_on_main_process(lambda: resolve_auto_precision(vars(self.args), self.config))
        is_resumed = self.checkpoint.path.exists() or self.state["step"] or fork
        self.data = deepcopy(self.config["data"]) if self.config and is_resumed else {}  # the held-out split
        stored_directory = fork.parent_directory if fork else self.directory
        self.generated_rows = GeneratedRows(stored_directory if self.config and is_resumed else None, self.data)
        CLEANUP_STACK.enter_context(self.generated_rows)
        # These are read now, since the files may be edited while the model loads.
        self.script_source = script.read_bytes()
        self.source_files = read_source_files(script) if self.is_main_process else {}
        self.digests = compute_digests(self.command_flags, script) if self.is_main_process else {}
        python_objects = find_python_objects(vars(self.args), sys._getframe(1).f_globals)  # the script is the caller
        self.object_digests = {name: compute_object_digest(value) for name, value in python_objects.items()}
        self.object_sources = {self.object_digests[name]: get_object_source(v) for name, v in python_objects.items()}
        if args.track:
            run_on_main_process(check_wandb_login)

        self.tracker: Tracker | None = None
        self.times: dict[str, float] = defaultdict(float)
        self.optimizer_metrics: dict[str, float] = {}  # of the current step
        self.progress = ProgressReporter(0, 0, self.is_main_process)
        self.last_save_time = time.monotonic()
        self.saved_step: int | None = None  # the last step that this process has saved
        self.polled_step: int | None = None  # the step for which the ranks have agreed on the next two
        self.is_stopping = self.is_save_interval_over = False

    # Initialisation -------------------------------------------------------------------------------

    @staticmethod
    def restore_flags(args: config.Dataclass) -> None:
        """With --resume, set omitted flags to their stored values. Call it if flags are read before `validate_args`."""
        restore_flags(args)

    def get_default_flags(self) -> config.Flags:
        return config.to_json_flags(config.get_default_flags(self.args))

    def resolve_epochs(self, example_count: int) -> None:
        """With --epochs, set `steps` to the number that covers `example_count` examples that many times."""
        flags = vars(self.args)
        if flags.get("epochs") and flags["steps"]:
            steps = math.ceil(flags["epochs"] * example_count / flags["prompts_per_step"])
            self.args.steps = self.command_flags["steps"] = steps

    def record_trained_prompts(self, prompts: Iterable[Any]) -> None:
        """Record prompts outside --dataset that the run trains on, so that no later run evaluates on them."""
        record_trained_fingerprints(self.data, {prompt.fingerprint for prompt in prompts})

    def start(self, model: Any, tokenizer: Any, *components: Checkpointable, sampler: str = "") -> tuple[int, int]:
        """Load the checkpoint, if there is one. Return the number of completed steps and of prompts consumed.

        The checkpoint includes `components`: optimisers with their parameters, and networks or lists of tensors that
        change without an optimiser, such as a moving reference.
        """
        log_message(f"{self.args.model} on {describe_devices()}" + (f", with {sampler}" if sampler else ""))
        if rewards := self.command_flags.get("reward"):
            log_message(f"Reward: {', '.join(rewards)}. Token limit: {self.command_flags.get('max_new_tokens')}.")
        RunDirectory.generated_token_count = 0
        self.model = model
        self.tokenizer = tokenizer
        self.initial_flags = dict(vars(self.args))
        for component in components:
            self.checkpoint.register_state(component)
            if isinstance(component, torch.optim.Optimizer):
                component.register_step_post_hook(partial(record_learning_rate, self.optimizer_metrics))
        run_on_main_process(partial(acquire_lock, self))
        if run_on_main_process(partial(read_stored_config, self)) != self.stored_config:
            raise InputError(f"another run has used {self.directory} while this one started. Repeat the command.")
        self.load_checkpoint()
        step = self.state["step"]
        starts_training = step == 0 and self.args.steps > 0 and bool(components)
        has_supervised_loss = bool({"max_length", "expert_dataset"} & vars(self.args).keys())
        if starts_training and self.args.lora_rank and has_supervised_loss:
            validate_frozen_head(model, tokenizer)
        rows = run_on_main_process(lambda: self.prepare_directory(step))
        if self.fork:
            self.write_checkpoint(step, self.state["position"])
            save_models(self, step)
            if step == self.args.steps:
                log_message(f"note: the fork starts at its last step, {step}. Raise --steps to train it.")
        is_dithered = get_compute_dtype(self.args.precision).itemsize == 2 and not self.args.lora_rank
        if starts_training and is_dithered and self.args.save_every:
            save_model(self, ["model-0"], {"step": 0})  # it has the same dither noise as model/
        is_toy_task = self.task in (["arithmetic"], ["calculator"], ["doors"])
        checks_gap = "Vllm" in sampler or "CudaGraph" in sampler  # these have their own copy of the weights
        self.alerts = Alerts(rows, is_toy_task, get_compute_dtype(self.args.precision), checks_gap)
        return step, self.state["position"]

    def load_checkpoint(self) -> None:
        """Load the run's own checkpoint, if it has one, or for a new fork its parent's."""
        path = self.checkpoint.path
        if fork := self.fork:
            path = run_on_main_process(lambda: find_checkpoint(fork.parent_directory, fork.step))
        exists = set(gather_object([path.exists()]))
        if len(exists) > 1:
            raise InputError(f"not every machine sees the checkpoint. Put {path.parents[1]} on a shared disk.")
        if False in exists:
            return
        state = migrate_checkpoint_state(self.checkpoint.read(path))
        step = state["step"]
        if step > self.args.steps:
            raise InputError(f"{path.parents[1]} is at step {step} already. Set --steps to at least {step}.")
        if fork:
            if set(gather_object([step])) != {fork.step or step}:
                raise InputError(f"{fork.parent_directory} saved while its checkpoint was read. Repeat the command.")
            state = adapt_parent_state(state, self.config["fork"]["flags"])
        vars(self.args).update(state.pop("changed_flags"))
        self.state |= state

    def prepare_directory(self, step: int) -> list[logs.Record]:
        """Record the flags and the digests, and truncate the logs to `step`. Return the remaining metrics rows."""
        args, directory = self.args, self.directory
        if UNKNOWN_DIGEST in self.digests.values():  # a model from the hub has been downloaded by now
            recomputed = compute_digests(self.command_flags, self.script)
            self.digests = {name: sha or recomputed.get(name, sha) for name, sha in self.digests.items()}
        self.digests = drop_unused_library_modules(self.digests) | self.object_digests
        awaits_evaluation = args.eval_every > 0 and not logs.is_evaluated(directory, step)
        has_work = step == 0 or step < args.steps or awaits_evaluation or bool(self.fork)
        precision = str(get_compute_dtype(args.precision)).removeprefix("torch.")
        history = update_history(self.config, step, self.digests, precision, has_work)
        if self.fork:
            self.fork.create_directory(directory, self.config, step)
        if has_work:
            reset_best_model(directory, self.config, step, self.digests)
        self.config = self.config | history
        self.config |= {"format_version": config.FORMAT_VERSION, "script": self.script.name, "args": self.command_flags}
        self.config["versions"] = {name: version(name) for name in ("torch", "transformers", "accelerate")}
        self.config["matmul_backend"] = self.matmul_backend
        self.config |= {"directory": str(directory.resolve()), "working_directory": os.getcwd()}
        if has_work and not is_stored_script(self.script):
            self.config["script_path"] = str(self.script.resolve())
        self.config["object_flags"] = config.list_object_flags(vars(args))
        self.config["sources"] = self.config.get("sources", {}) | self.object_sources
        self.config |= {"saved_step": step, "data": self.data}
        if args.track:
            self.config.setdefault("wandb_id", uuid.uuid4().hex[:12])
        trained = self.data.pop("trained", None)
        config.write_config(directory, self.config)
        self.generated_rows.save(directory)
        if trained is not None:
            config.write_trained_fingerprints(directory, trained, step)
        if has_work:
            save_script_copy(directory, self.script_source, self.config, step)
        logs.truncate_logs(directory, step)
        if has_work:
            write_source_files(directory, self.source_files)
        if args.track:
            self.tracker = Tracker(directory, self.config, step)
        if args.save_every and step < args.steps:
            log_message(f"To resume after an interruption, repeat the command with --run-dir {directory} --resume")
        return logs.read_metrics(directory)

    # The loop -------------------------------------------------------------------------------------

    def iterate_steps(self, completed_steps: int) -> Iterator[int]:
        """Yield the remaining steps, and report the progress. Meanwhile, SIGTERM and SIGUSR1 wait for a save."""
        total = self.args.steps
        self.progress = ProgressReporter(completed_steps, total, self.is_main_process)
        self.last_save_time = time.monotonic()
        with self.progress.bar, STOP_SIGNAL_HANDLER.defer_signals():
            for step in range(completed_steps + 1, total + 1):
                self.times.clear()
                self.optimizer_metrics.clear()
                RunDirectory.generated_token_count = 0
                self.last_timestamp = time.perf_counter()
                yield step
                self.progress.bar.update()
                # A signal during the save, or the evaluation after it, needs no further step.
                if self.saved_step == step < total and any(gather_object([STOP_SIGNAL_HANDLER.is_stop_requested])):
                    self.exit_for_requeue(step)

    @staticmethod
    def record_generated_tokens(count: int) -> None:
        """Add `count` to the step's `generated_tokens`. Every sampler calls this for the tokens of its own rank."""
        RunDirectory.generated_token_count += count

    def record_time(self, name: str) -> None:
        """Add the time since the previous call, or since the step began, to time/`name` and to time/step."""
        now = time.perf_counter()
        self.times[f"time/{name}"] += now - self.last_timestamp
        self.times["time/step"] += now - self.last_timestamp
        self.last_timestamp = now

    def needs_evaluation(self, step: int) -> bool:
        """Whether an evaluation is due at `step` and has not been logged yet."""
        every = self.args.eval_every
        is_due = bool(every) and (step % every == 0 or step == self.args.steps)
        return is_due and not run_on_main_process(lambda: logs.is_evaluated(self.directory, step))

    def needs_save(self, step: int) -> bool:
        """Whether a save is due by --save-every, by --save-every-minutes or for a signal. Every rank must call this."""
        if self.polled_step != step:  # clocks and signals differ by rank, and a second call must give the same result
            interval = 60 * getattr(self.args, "save_every_minutes", 0)
            is_over = 0 < interval <= time.monotonic() - self.last_save_time
            ranks = gather_object([(STOP_SIGNAL_HANDLER.is_stop_requested, is_over)])
            self.is_stopping, self.is_save_interval_over = map(any, zip(*ranks))
            self.polled_step = step
        is_scheduled = step == self.args.steps or (self.args.save_every > 0 and step % self.args.save_every == 0)
        return is_scheduled or self.is_stopping or self.is_save_interval_over

    def get_changed_flags(self) -> config.Flags:
        """The flags that the loop has changed in `args`. Raises `InputError` for those in `INIT_ONLY_FLAGS`."""
        flags = vars(self.args)
        changed = {name: flags[name] for name, value in self.initial_flags.items() if flags[name] != value}
        for name in changed.keys() & INIT_ONLY_FLAGS:
            reason = f"args.{name} changed from {self.initial_flags[name]!r:.80} to {changed[name]!r:.80} in the loop"
            hint = "Update the object that was built from it"
            if "learning_rate" in name:
                hint = 'Set "peak_lr" in optimizer.param_groups'
            raise InputError(f"{reason}, but it is read only during initialisation. {hint}.")
        return config.to_json_flags(changed)

    # Logging --------------------------------------------------------------------------------------

    def log(
        self,
        step: int,
        metrics: logs.Record,
        completions: list[Any],
        advantages: list[float],
        token_advantages: Any = None,
    ) -> None:
        """Write a step's metrics, timings and samples. `advantages` is [N], and `token_advantages` is [N, T]."""
        metrics = metrics | self.times
        metrics |= {name: value for name, value in self.optimizer_metrics.items() if name not in metrics}
        token_counts, peak_bytes = zip(*gather_object([(RunDirectory.generated_token_count, get_peak_memory_bytes())]))
        if any(token_counts):  # they are 0 if the samplers run in other processes, and the script then logs its own
            metrics["generated_tokens"] = sum(token_counts)
        if (token_count := metrics.get("generated_tokens", metrics.get("trained_tokens"))) and metrics.get("time/step"):
            metrics["system/tokens_per_second"] = token_count / metrics["time/step"]
        metrics["system/peak_memory_gb"] = max(peak_bytes) / 1e9
        if self.is_main_process:
            logs.append_rows(self.directory / logs.METRICS, [{"step": step} | metrics])
            samples = write_training_samples(self, step, completions, advantages, token_advantages)
            if self.tracker:
                self.tracker.log(step, metrics, samples, "samples")
            self.progress.report_step(step, metrics)
        self.alerts.check(metrics, step == self.args.steps)
        self.get_changed_flags()  # raises if the loop changed a flag that is read only during initialisation

    def log_evaluation(self, step: int, metrics: dict[str, float], greedy: list[Any], sampled: list[Any]) -> None:
        """Add `metrics` to the step's row. Log all greedy completions, and the samples of --log-samples prompts."""
        score = get_selection_score(metrics, vars(self.args))
        if self.args.steps and score > run_on_main_process(partial(read_best_record, self))["score"]:
            save_model(self, ["best"], {"step": step, "score": score})
        if not self.is_main_process:
            return
        samples = write_evaluation_samples(self, step, greedy, sampled)
        logs.add_metrics(self.directory, step, metrics)
        if self.tracker:
            self.tracker.log(step, metrics, samples, "eval_samples")

    # Saving and finishing -------------------------------------------------------------------------

    def write_checkpoint(self, step: int, position: int) -> None:
        """No random state is saved, since each step is reseeded."""
        excluded_flags = config.RESUME_MUTABLE_FLAGS - {"loss_scale"}
        flags = {name: value for name, value in self.get_changed_flags().items() if name not in excluded_flags}
        state = self.state | {"step": step, "position": position, "changed_flags": flags}
        self.checkpoint.write(state, getattr(self.args, "keep_checkpoints", 1))  # a user's script may lack the flag

    def save_if_due(self, step: int, position: int) -> None:
        """Every rank must call this, to gather the shards. After a signal, it exits once the save is complete."""
        if not self.needs_save(step):
            return
        save_models(self, step)
        is_periodic = self.args.save_every or getattr(self.args, "save_every_minutes", 0)
        if is_periodic or self.is_stopping or self.checkpoint.step is not None:  # never leave an outdated checkpoint
            self.write_checkpoint(step, position)
        if self.is_main_process:  # saved_step distinguishes a deleted checkpoint from one that was never written
            config.write_config(self.directory, self.config | {"saved_step": step})
            write_model_cards(self)
        self.saved_step, self.last_save_time = step, time.monotonic()
        if self.is_stopping and (step < self.args.steps or self.needs_evaluation(step)):  # a resume runs the evaluation
            self.exit_for_requeue(step)

    def exit_for_requeue(self, step: int) -> NoReturn:
        """Wait for rank 0's save, since a launcher kills every rank when one exits."""
        run_on_main_process(lambda: log_message(f"Saved step {step}. To continue: plainrl resume {self.directory}"))
        raise SystemExit(REQUEUE_EXIT_STATUS)

    def finish(self) -> Path:
        if self.is_main_process:
            write_model_cards(self)
        model = self.directory / "model"
        line = f"Done. The model is in {model}" if model.exists() else f"Done. The scores are in {self.directory}"
        if "step" in (best_record := read_best_record(self)):
            line += f", and the best evaluated one, of step {best_record['step']}, in {self.directory / 'best'}"
        log_message(line)
        return self.directory
