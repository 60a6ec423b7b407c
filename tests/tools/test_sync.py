"""Every script has the shared part of grpo.py, as tools/sync.py writes it, and its parent's flags."""

import ast
import re
import shutil

import pytest

import toy
from plainrl.paths import ALGORITHMS, PARENTS
from tools import sync

# The shared flags whose type or help a script overrides, since their meaning differs in it.
OVERRIDDEN_FLAGS = {
    "dapo": {"advantage_scale", "loss_aggregation"},
    "rloo": {"clip"},
    "cispo": {"advantage_scale", "loss_aggregation"},
    "kl_cov": {"clip"},
    "multi_turn": {"clip", "reward", "max_new_tokens", "max_prompt_tokens"},
    "turn_ppo": {"gamma"},
    "spiral": {"environment", "max_turns", "max_episode_tokens"},
    "prorl": {"kl_coef"},
    "rlpr": {"dynamic_sampling", "kl_coef"},
    "t1": {"kl_coef"},
    "sft": {"dataset", "dataset_weights", "answer_column", "steps", "prompts_per_step", "seed", "share_prefix"}
    | {"eval_prompts", "learning_rate"},
    "reward_model": {"dataset_weights", "prompts_per_step", "eval_prompts"},
    "dpo": {"dataset_weights", "prompts_per_step", "eval_prompts"},
}


def read_source(name):
    return ALGORITHMS[name].read_text(encoding="utf-8")


def get_definition(name, function):
    return ast.get_source_segment(read_source(name), sync.parse_definitions(read_source(name))[function])


def parse_flags(name):
    """Each flag's type and help, without its default."""
    fields = re.findall(r"^    (\w+): (.+?) = .*?  # (.*)$", get_definition(name, "Args"), re.MULTILINE)
    return {flag: (annotation, text) for flag, annotation, text in fields}


@pytest.fixture
def script_paths(tmp_path, monkeypatch):
    """Copy the project, point tools/sync.py at the copy, and return the copy's script paths by name."""
    originals = [sync.TEMPLATE, *sync.list_scripts()]
    for path in [*originals, toy.ROOT / "pyproject.toml"]:
        target = tmp_path / path.relative_to(toy.ROOT)
        target.parent.mkdir(exist_ok=True)
        shutil.copy(path, target)
    for package in ("utils", "plainrl"):  # ruff sorts an import as first-party only if its module exists
        shutil.copytree(toy.ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sync, "ROOT", tmp_path)
    monkeypatch.setattr(sync, "TEMPLATE", tmp_path / "grpo.py")
    return {path.stem: tmp_path / path.relative_to(toy.ROOT) for path in originals}


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_sync_changes_no_script(script_paths, capsys):
    assert set(script_paths) == set(ALGORITHMS)
    sync.main()
    assert capsys.readouterr().out == "", "run `make sync`"


def test_sync_propagates_edit_and_import_only_to_scripts_that_use_it(script_paths, monkeypatch):
    monkeypatch.setattr(sync, "list_scripts", lambda: [script_paths["dapo"], script_paths["prorl"]])
    replace_text(script_paths["grpo"], "import random\n", "import random\nimport warnings\n")
    replace_text(script_paths["grpo"], "def load_reference(", "@warnings.deprecated('x')\ndef load_reference(")
    replace_text(
        script_paths["grpo"], "def create_accelerator(", "def unused():\n    pass\n\n\ndef create_accelerator("
    )
    replace_text(script_paths["dapo"], "timedelta(hours=", "timedelta(minutes=")
    sync.main()
    expected = read_source("dapo").replace("def load_reference(", '@warnings.deprecated("x")\ndef load_reference(')
    assert script_paths["dapo"].read_text() == expected.replace("import re\n", "import re\nimport warnings\n")
    assert script_paths["prorl"].read_text() == read_source("prorl")  # it does not use load_reference


@pytest.mark.parametrize("name", PARENTS)
def test_shared_flags_keep_type_and_help(name):
    script_flags, parent_flags = parse_flags(name), parse_flags(PARENTS[name])
    assert "model" in script_flags
    assert {
        flag for flag in script_flags if parent_flags.get(flag, script_flags[flag]) != script_flags[flag]
    } == OVERRIDDEN_FLAGS.get(name, set())


@pytest.mark.parametrize(
    "function, names",
    [
        ("compute_kl_penalty", ["ppo", "rloo", "reinforce_pp", "t1"]),
        ("whiten", ["ppo", "reinforce_pp"]),
        ("Critic", ["ppo", "turn_ppo"]),
        ("make_episode_batch", ["multi_turn", "turn_ppo", "spiral"]),
        ("loss_weights", ["multi_turn", "turn_ppo"]),
        ("move_reference", ["prorl", "t1"]),
        ("load_updatable_reference", ["prorl", "t1"]),
    ],
)
def test_definition_is_identical_across_scripts(function, names):
    assert len({get_definition(name, function) for name in names}) == 1


@pytest.mark.parametrize("name", ALGORITHMS)
def test_script_imports_no_other_script(name):
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", read_source(name), re.MULTILINE))
    assert "utils" in imported
    assert not imported & {"variants", "supervised", "benchmarks", *ALGORITHMS}
