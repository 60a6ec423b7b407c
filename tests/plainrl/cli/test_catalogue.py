"""The catalogue of methods, and `plainrl papers`."""

import re
import shlex

import pytest

from plainrl import InputError
from plainrl.catalogue import EVIDENCE_LEVELS, load_catalogue
from plainrl.cli import SUBCOMMANDS
from plainrl.cli.papers import main
from plainrl.paths import ALGORITHMS, NAMES, ROOT, find_script
from plainrl.stages.flags import group_flags
from plainrl.stages.plan import read_args_class

CATALOGUE = load_catalogue(ROOT)


def search_names(query):
    return [method.name for method in CATALOGUE.search(query)]


def test_every_entry_has_evidence_and_every_script_has_entry():
    assert [m.name for m in CATALOGUE.methods if m.checked not in EVIDENCE_LEVELS.keys() - {"unchecked"}] == []
    assert len({method.name.lower() for method in CATALOGUE.methods}) == len(CATALOGUE.methods)
    assert len(CATALOGUE.recommendations) == 10
    assert set(ALGORITHMS.values()) - {ROOT / method.file for method in CATALOGUE.methods} == {
        ALGORITHMS["sft"],
        ALGORITHMS["reward_model"],
    }
    problems = CATALOGUE.group_by_problem()
    assert all(
        problem in problems or problem == "No completion is correct"
        for m in CATALOGUE.methods
        for problem in m.other_problems
    )


def test_files_and_flags_of_every_entry_exist():
    for method in CATALOGUE.methods:
        assert method.file or method.command, method.name
        paths = [method.file, *re.findall(r"\bexamples/[\w/.]+", method.command)]
        assert all((ROOT / path).exists() for path in paths), method.name
        _, script, *arguments = shlex.split(method.command, comments=True) or ["", "list"]
        if script in NAMES:
            declared_names = {"help", *read_args_class(find_script(script)).__dataclass_fields__}
            assert group_flags(arguments, method.name).keys() <= declared_names, method.name
        else:
            assert script in [*SUBCOMMANDS, "-m"] or (ROOT / script).exists(), method.name


def test_search_by_name_ranks_method_first():
    assert [m.name for m in CATALOGUE.methods if m.name not in search_names(m.name)[:2]] == []
    assert search_names("grpo")[0] == "GRPO" and search_names("dr grpo")[0] == "Dr. GRPO"


def test_search_matches_ids_problems_and_ideas():
    assert search_names("https://arxiv.org/abs/2507.18071v2") == ["GSPO"]
    assert {"KL-Cov", "DAPO", "bapo"} <= set(search_names("ENTROPY collapse"))
    assert search_names("clip_cov") == ["KL-Cov"] and search_names("?") == []


def test_command_prints_evidence_and_command(capsys):
    main(["gspo"])
    output = capsys.readouterr().out
    assert "Checked against: a peer's implementation" in output and "Run: plainrl gspo" in output
    main([])
    output = capsys.readouterr().out
    assert all(method.name in output for method in CATALOGUE.methods)
    with pytest.raises(InputError, match="Did you mean vineppo"):
        main(["vinepo"])
