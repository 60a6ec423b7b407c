"""The judge's model and options. Environment variables set them, and a run stores them with its flags."""

import json
import os

from plainrl.rewards.identity import get_reward_identity
from plainrl.runs.config import Flags
from plainrl.runs.error_handling import CLEANUP_STACK

JUDGE_ENV_VARS = {"judge_model": "JUDGE_MODEL", "judge_options": "JUDGE_OPTIONS"}


def get_judge_settings(flags: Flags) -> Flags:
    """`judge_model` and `judge_options` if any of the run's rewards uses the judge, or else an empty dict."""
    values = [value for name, value in flags.items() if name.endswith("reward")]
    specs = [spec for value in values for spec in (value if isinstance(value, tuple) else [value])]
    identities = [get_reward_identity(spec) for spec in specs if callable(spec) or isinstance(spec, str)]
    return {name: value for identity in identities for name, value in identity.items() if name in JUDGE_ENV_VARS}


def format_judge_env_vars(flags: Flags) -> dict[str, str]:
    """The environment variables that reproduce the judge's settings in `flags`."""
    values = {env_var: flags[name] for name, env_var in JUDGE_ENV_VARS.items() if flags.get(name)}
    return {env_var: value if isinstance(value, str) else json.dumps(value) for env_var, value in values.items()}


def restore_judge_env_vars(stored_flags: Flags) -> None:
    """Set the judge's unset environment variables to their stored values, until `train` returns."""
    for env_var, value in format_judge_env_vars(stored_flags).items():
        if env_var not in os.environ:
            os.environ[env_var] = value
            CLEANUP_STACK.callback(os.environ.pop, env_var, None)
