"""Read and validate the TOML file of `plainrl stages`."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from plainrl.data.files import decode_text
from plainrl.errors import InputError

MAX_FILE_BYTES = 10**6
MAX_STAGE_COUNT = 1000
NAME_PATTERN = r"\w[\w-]{0,59}"  # a stage's name is also that of its directory


class StageTable(BaseModel, extra="forbid", strict=True):
    name: Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
    command: str  # an algorithm's name or a script, with its flags
    independent: bool | None = None  # overrides the file's value
    domain: str | None = None  # the evaluation dataset that it trains for, if the names of its datasets do not say


class StagesFile(BaseModel, extra="forbid", strict=True):
    stages: Annotated[list[StageTable], Field(min_length=1, max_length=MAX_STAGE_COUNT)]
    flags: str = ""  # for every stage whose script has them
    independent: bool = False  # start each stage from the base model
    lab: bool = False  # add the lab's flags
    metric: str = "reward"  # the evaluation metric in the table of transfer
    launcher: str = ""  # replaces `python`, as in "accelerate launch --num_processes 8"


def describe_validation_error(error: ValidationError) -> str:
    """The first unknown key, since it is often the misspelling of a missing one, or else the first error."""
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    location = details["loc"]
    key = location[-1]
    prefix = f"stage {int(location[1]) + 1}: " if len(location) > 1 else ""
    if details["type"] == "extra_forbidden":
        known_keys = ", ".join((StageTable if prefix else StagesFile).model_fields)
        hint = " Shared keys go above the first [[stages]]." if prefix and key in StagesFile.model_fields else ""
        return f"{prefix}unknown key {key!r:.40}; the keys are {known_keys}.{hint}"
    if key == "stages" or isinstance(key, int):
        return f"expected 1 to {MAX_STAGE_COUNT:,} [[stages]] tables, each with a name and a command."
    if details["type"] == "string_pattern_mismatch":
        return f"{prefix}the name {details['input']!r:.40} is invalid. Use up to 60 letters, digits, - and _."
    return f"{prefix}{key}: {details['msg'].lower()}."


def read_stages_file(path: Path) -> StagesFile:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass a TOML file, such as examples/stages/nemotron_cascade.toml.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES / 1e6:g} MB for a list of stages.")
    try:
        return StagesFile.model_validate(tomllib.loads(decode_text(path.read_bytes(), path)))
    except ValidationError as error:
        raise InputError(f"{path}: {describe_validation_error(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
