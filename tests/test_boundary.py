"""Imports point in one direction: a script, then utils/, then the library."""

import ast
import json
import re
from importlib import import_module

import pytest

import toy
from plainrl.paths import ALGORITHMS, NAMES, find_script

LIBRARY = toy.ROOT / "plainrl"
# Every name of the library that a script or utils/ may import. A stored copy depends on each, so none is removed.
EXPORTS = {
    "plainrl": {"InputError", "log_message"},
    "plainrl.data": {"ChatFormat", "DataSource", "Prompt"},
    "plainrl.distributed": {"broadcast_sharded_weights", "gather_full_tensor", "is_sharded", "run_on_main_process"},
    "plainrl.environments": {"Environment", "StepResult"},
    "plainrl.hardware": {
        "GraphEngine",
        "build_attention_inputs",
        "compute_fused_logprobs",
        "supports_packed_attention",
        "get_compute_dtype",
        "prepare_libraries",
        "use_fast_kernels",
        "use_packed_weights",
    },
    "plainrl.models": {"ModelSource", "create_adapter_writer", "create_vllm_engine", "iterate_merged_weights"},
    "plainrl.remote": {"RemoteObject"},
    "plainrl.rewards": {
        "GenerativeVerifier",
        "Reward",
        "has_label",
        "load_rewards",
        "math_reward",
        "sum_spans_by_token",
    },
    "plainrl.runs": {"RunDirectory", "handle_cli_errors", "training_context", "resolve_sampler", "validate_args"},
    "plainrl.zero_gradient": {"is_loss_provably_zero"},
}


def list_imports(path):
    """Each (module, name) that the file imports, at any depth. The name is None for `import module`."""
    imports = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            imports += [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.module, alias.name) for alias in node.names]
    return imports


def test_library_imports_no_script_utils_or_benchmark():
    forbidden = {"utils", "benchmarks", "variants", "supervised", *ALGORITHMS}
    for path in set(LIBRARY.rglob("*.py")) - set(LIBRARY.glob("cli/*.py")):
        assert not forbidden & {module.partition(".")[0] for module, _ in list_imports(path)}, path


def test_scripts_and_utils_import_exactly_the_exported_names():
    paths = [*map(find_script, NAMES), *toy.ROOT.glob("utils/*.py")]
    imported = {pair for path in paths for pair in list_imports(path) if pair[0].partition(".")[0] == "plainrl"}
    assert imported - {("plainrl.preflight", None)} == {
        (module, name) for module, names in EXPORTS.items() for name in names
    }


@pytest.mark.parametrize("module", EXPORTS)
def test_manual_documents_each_exported_name(module):
    page = (toy.ROOT / "docs" / "library.md").read_text()
    assert EXPORTS[module] - {"math_reward"} <= set(import_module(module).__all__)
    assert EXPORTS[module] <= set(re.findall(r"`(\w+)", page))


def test_default_task_imports_no_verifier_sandbox_reader_or_other_task(task, tmp_path):
    flags = dict(model=task["model"], steps=1, prompts_per_step=1, eval_prompts=2, run_dir=str(tmp_path))
    program = f"import grpo, json, sys; grpo.train(grpo.Args(**{flags})); print(json.dumps(list(sys.modules)))"
    modules = set(json.loads(toy.run_python_process("-c", program).splitlines()[-1]))
    unused = re.compile(
        r"plainrl\.(rewards\.(math|judge|code|ifeval|gym|reward_model|user_files)|sandbox|environments|data\.files"
        r"|data\.tasks\.(?!arithmetic))"
    )
    assert not set(filter(unused.match, modules))
    digests = toy.read_config(tmp_path)["digests"]
    assert {"plainrl/data/tasks/arithmetic.py", "utils/sampler.py"} <= digests.keys()
    assert "plainrl/rewards/judge.py" not in digests


def test_copy_of_grpo_stays_within_line_limits(tmp_path):
    toy.run_python_process("-m", "plainrl", "copy", "grpo", tmp_path)
    lines = (tmp_path / "grpo.py").read_text().splitlines()
    assert len(lines) <= 690 and lines.index("    return run.finish()") < 290
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.rglob("*.py")) <= 2700
