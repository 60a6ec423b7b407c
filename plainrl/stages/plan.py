"""Expand a file of stages into complete commands. Every flag is checked here, before the first stage starts."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

from plainrl.preflight import load_args_class

import tyro

from plainrl.errors import InputError
from plainrl.experiments.commands import LAB_PREFIX, PLAINRL_PREFIX
from plainrl.paths import NAMES, find_script, format_suggestion
from plainrl.runs.config import Flags, format_flag
from plainrl.stages.flags import FlagArguments, create_flag, flatten_flags, group_flags, split_command_line
from plainrl.stages.schema import StagesFile, StageTable

RUN_REFERENCE = re.compile(r"\{run:([^{}]*)\}")  # an earlier stage's run directory
RESERVED_FLAGS = ("run_dir", "resume")
SEED_STRIDE = 1000  # a stage's seed less its parent's. With an equal seed, it would repeat its parent's prompts.


@dataclass
class Stage:
    name: str
    script_name: str  # an algorithm's name, or the path of a script
    flags: FlagArguments  # in which {run:NAME} is not yet replaced
    parent: Stage | None = None  # the stage whose model it starts from
    domain: str | None = None
    data_stages: list[Stage] = field(default_factory=list)  # those whose runs its datasets are made from
    values: Flags = field(default_factory=dict)  # of every flag of its script

    @property
    def references(self) -> set[str]:
        """The names of the stages whose outputs it reads."""
        return set(RUN_REFERENCE.findall(" ".join(flatten_flags(self.flags))))

    @property
    def lineage(self) -> list[Stage]:
        """The stages that trained its model, from the first one to itself."""
        stages = [self]
        while stages[-1].parent:
            stages.append(stages[-1].parent)
        return stages[::-1]

    @property
    def is_scored(self) -> bool:
        """Whether it has a row in the table of transfer. A supervised stage evaluates no reward."""
        return bool(self.values["steps"] and self.values["eval_every"]) and "reward" in self.values

    def set_flag(self, name: str, value: Any) -> None:
        self.flags |= create_flag(name, value)
        self.values[name] = value

    def build_arguments(self, output_directory: Path) -> list[str]:
        """The arguments of `python`."""
        program = [*PLAINRL_PREFIX, self.script_name] if self.script_name in NAMES else [self.script_name]
        flags = [
            RUN_REFERENCE.sub(lambda match: str(output_directory / match[1]), argument)
            for argument in flatten_flags(self.flags)
        ]
        return [*program, *flags, "--run-dir", str(output_directory / self.name), "--resume"]


def parse_stage_command(table: StageTable) -> tuple[str, FlagArguments]:
    """The script's name and the flags of a command, which may start with `python` or `plainrl`."""
    location = f"the command of stage {table.name}"
    arguments = split_command_line(table.command, location)
    for prefix in (["python"], PLAINRL_PREFIX, ["plainrl"]):
        arguments = arguments[len(prefix) :] if arguments[: len(prefix)] == prefix else arguments
    script_name, *flags = arguments or [""]
    if script_name == LAB_PREFIX[-1]:
        raise InputError(f"{location} starts with `lab`. Remove that, and write `lab = true` above the stages.")
    if not find_script(script_name).is_file():
        reason = f"{location} starts with {script_name[:60]!r}, which is not an algorithm or a file"
        raise InputError(f"{reason}.{format_suggestion(script_name, NAMES)}")
    return script_name, group_flags(flags, location)


def read_args_class(script: Path) -> Any:
    if not (args_class := load_args_class(script)):
        hint = "Its `Args` must be a dataclass that uses only built-in types, Path and Literal."
        raise InputError(f"cannot read the flags of {script}. {hint}")
    return args_class


def parse_flag_values(stage: Stage, args_class: Any) -> Flags:
    if reserved := [name for name in RESERVED_FLAGS if name in stage.flags]:
        raise InputError(f"stage {stage.name}: remove {format_flag(reserved[0])}, which `plainrl stages` sets itself.")
    try:
        return vars(tyro.cli(args_class, args=flatten_flags(stage.flags), prog=f"plainrl {stage.script_name}"))
    except SystemExit:
        raise InputError(f"stage {stage.name} has an invalid flag, which is named above.") from None


def select_parent(stage: Stage, earlier_stages: dict[str, Stage], is_independent: bool, has_own_model: bool) -> None:
    """Set the stage's parent and its --model. A stage with --steps 0 saves no model, so it is never a parent."""
    trained_stages = {f"{{run:{name}}}": other for name, other in earlier_stages.items() if other.values["steps"]}
    if has_own_model:
        reference = RUN_REFERENCE.match(stage.values["model"])
        if not reference or reference[0] not in trained_stages:
            hint = "Put the base model in `flags`, or name an earlier stage that trains, as in {run:NAME}/model."
            raise InputError(f"stage {stage.name} sets --model to {stage.values['model']}. {hint}")
        stage.parent = trained_stages[reference[0]]
    elif trained_stages and not is_independent:
        reference_text, stage.parent = list(trained_stages.items())[-1]
        stage.set_flag("model", f"{reference_text}/model")


def link_data_stages(stage: Stage, earlier_stages: dict[str, Stage]) -> None:
    """Find the stages that this one's datasets read. Those log every sample by default, for `load_pass_rates`."""
    if unknown := sorted(stage.references - earlier_stages.keys()):
        raise InputError(f"stage {stage.name} has {{run:{unknown[0]}}}, but no earlier stage has that name.")
    data_flags = {name: arguments for name, arguments in stage.flags.items() if name.endswith("dataset")}
    stage.data_stages = [earlier_stages[name] for name in RUN_REFERENCE.findall(" ".join(flatten_flags(data_flags)))]
    for data_stage in stage.data_stages:
        if "log_samples" not in data_stage.flags:
            data_stage.set_flag("log_samples", -1)


def expand_stages(
    file: StagesFile, overrides: FlagArguments, get_lab_flags: Callable[[Path], list[str]]
) -> list[Stage]:
    """The stages of `file`. Precedence rises from the lab's flags to the shared ones, a stage's own and `overrides`."""
    shared_flags = group_flags(split_command_line(file.flags, "`flags`"), "`flags`")
    unused_names = shared_flags.keys() | overrides.keys()
    get_args_class = cache(read_args_class)
    stages: dict[str, Stage] = {}
    for table in file.stages:
        if table.name.lower() in map(str.lower, stages):  # some file systems ignore case
            raise InputError(f"two stages are named {table.name}. Rename one.")
        script_name, own_flags = parse_stage_command(table)
        script = find_script(script_name)
        args_class = get_args_class(script)
        declared_names = {flag.name for flag in fields(args_class)}
        unused_names -= declared_names
        # The command line selects the base model, and does not turn an evaluation into training.
        protected_names = {"model"} & own_flags.keys()
        protected_names |= {"steps"} if own_flags.get("steps") in (["--steps", "0"], ["--steps=0"]) else set()
        flags = group_flags(get_lab_flags(script) if file.lab else [], "the lab")
        flags |= {name: shared_flags[name] for name in shared_flags if name in declared_names} | own_flags
        flags |= {name: overrides[name] for name in overrides if name in declared_names - protected_names}

        stage = Stage(table.name, script_name, flags, domain=table.domain)
        stage.values = parse_flag_values(stage, args_class)
        link_data_stages(stage, stages)
        is_independent = file.independent if table.independent is None else table.independent
        select_parent(stage, stages, is_independent, has_own_model="model" in own_flags)
        if stage.parent and ("seed" not in own_flags or "seed" in overrides):
            stage.set_flag("seed", stage.parent.values["seed"] + SEED_STRIDE)
        stages[stage.name] = stage
    if unused_names:
        raise InputError(f"no stage's script has the flag {format_flag(min(unused_names))}. Correct or remove it.")
    return list(stages.values())
