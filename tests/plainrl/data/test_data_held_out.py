"""Selection of evaluation prompts, and their exclusion from training, resumed runs and parent runs."""

import json
import shutil
from pathlib import Path

import pytest
from test_data_prompts import DEFAULTS, fixed_context_length, get_texts, load_split, make_questions, write_dataset  # noqa: F401

from plainrl import InputError
from plainrl.runs.config import to_json_flags, write_trained_fingerprints
from plainrl.runs.digests import compute_digest

# ruff: noqa: F811


def round_trip_json(record):
    return json.loads(json.dumps(record))


def test_split_defaults_to_full_eval_dataset_or_100_held_out_prompts(write_dataset):
    path = write_dataset("a", make_questions(600))
    assert len(load_split(path)[1]) == 100
    assert len(load_split("arithmetic", eval_dataset=(path,))[1]) == 600


def test_split_deduplicates_eval_problems(write_dataset):
    repeated = write_dataset("test", make_questions(30) * 32)
    assert sorted(get_texts(load_split("arithmetic", eval_dataset=(repeated,))[1])) == sorted(make_questions(30))
    assert len(set(get_texts(load_split("arithmetic", eval_dataset=(repeated,), eval_prompts=20)[1]))) == 20


def test_split_keeps_equal_prompts_with_different_answers():
    rows = [{"prompt": "Reverse Ab", "answer": "bA"}, {"prompt": "Reverse ab", "answer": "ba"}]
    assert len(load_split("arithmetic", eval_dataset=(rows,))[1]) == 2


def test_split_excludes_eval_dataset_prompts_from_training(write_dataset):
    path = write_dataset("sums_train", make_questions(20))
    flags = dict(eval_dataset=(write_dataset("sums_test", ["Q  3", [{"role": "user", "content": "q 4"}], "new"]),))
    train_prompts, eval_prompts = load_split(path, eval_prompts=1, **flags)
    assert get_texts(train_prompts) == make_questions(3) + make_questions(15, 5)
    assert {prompt.source for prompt in [*train_prompts, *eval_prompts]} == {"sums"}
    assert len(load_split(path, keep_shared=True, **flags)[0]) == 20
    assert len(load_split(path, record={"format_version": 1}, **flags)[0]) == 20


def test_split_rejects_full_overlap_unless_steps_is_zero(write_dataset):
    path = write_dataset("a", make_questions(5))
    assert len(load_split(path, eval_dataset=(path,), steps=0)[1]) == 5
    with pytest.raises(InputError, match=r"every prompt of .* is in --eval-dataset too"):
        load_split(path, eval_dataset=(path,))


@pytest.mark.parametrize("count", [3, 7, 100])
def test_resume_keeps_held_out_prompts_after_rows_are_added(write_dataset, count):
    paths, record = (write_dataset("a", make_questions(50)), write_dataset("b", make_questions(40, 30))), {}
    train_prompts, held_out = load_split(*paths, record=record, eval_prompts=count)
    resumed_prompts, resumed_held_out = load_split(*paths, record=round_trip_json(record), eval_prompts=count)
    assert (resumed_prompts.take(0, 99), resumed_held_out) == (train_prompts.take(0, 99), held_out)
    write_dataset("a", make_questions(50) + make_questions(200, 1000))
    train_prompts, resumed_held_out = load_split(*paths, record=round_trip_json(record), eval_prompts=count)
    assert resumed_held_out == held_out and not set(get_texts(train_prompts)) & set(get_texts(held_out))


@pytest.mark.parametrize("has_eval_dataset", [False, True])
@pytest.mark.parametrize("is_v1", [False, True])
def test_resume_rejects_changed_eval_prompts(write_dataset, has_eval_dataset, is_v1):
    path = write_dataset("a", make_questions(50))
    dataset, flags = ("arithmetic", {"eval_dataset": (path,)}) if has_eval_dataset else (path, {})
    digests = {f"a.jsonl (--{'eval-' * has_eval_dataset}dataset)": compute_digest(Path(path))}
    record = {"format_version": 1, "digests": digests} if is_v1 else {}
    assert load_split(dataset, record=round_trip_json(record) if is_v1 else record, **flags)[1]
    write_dataset("a", [f"{text} ?" for text in make_questions(50)])
    with pytest.raises(InputError, match=r"changed.*Restore the file"):
        load_split(dataset, record=round_trip_json(record), **flags)


def test_resume_drops_overlong_eval_prompts_for_v1_run(write_dataset):
    flags = dict(eval_dataset=(write_dataset("a", ["a", "b " * 200]),), record={"format_version": 1})
    assert get_texts(load_split("arithmetic", **flags)[1]) == ["a"]


@pytest.fixture
def write_run(tmp_path):
    """A function that writes the records of a run with the given flags, and returns its model directory."""

    def write_run(name, dataset, is_v1=False, keep_shared=False, **flags):
        record = {}
        load_split(dataset, record=record, keep_shared=keep_shared, **flags)
        trained = record.pop("trained")
        config = {
            "script": "grpo.py",
            "args": to_json_flags(DEFAULTS | flags | {"dataset": (dataset,), "save_every": 1}),
        }
        if is_v1:
            files = map(Path, [dataset, *flags.get("eval_dataset", ())])
            config |= {
                "format_version": 1,
                "digests": {f"{file.name} (--dataset)": compute_digest(file) for file in files},
            }
        else:
            config |= {"format_version": 2, "data": record}
        (tmp_path / name / "model").mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        (tmp_path / name / "metrics.jsonl").touch()
        if not is_v1:
            write_trained_fingerprints(tmp_path / name, trained, step=0)
        return str(tmp_path / name / "model")

    return write_run


@pytest.mark.parametrize("is_v1", [False, True])
def test_split_excludes_training_data_of_parent_runs(write_dataset, write_run, is_v1):
    path = write_dataset("a", make_questions(200))
    parent = write_run("parent", path, is_v1, eval_prompts=2)
    child = write_run("child", write_dataset("b", make_questions(9, 500)), model=parent)
    for model in (parent, child):
        assert load_split(path, model=model, eval_prompts=40)[1] == load_split(path, eval_prompts=2)[1]
        with pytest.raises(InputError, match="trained on data with 198 of the 200 prompts"):
            load_split("arithmetic", eval_dataset=(path,), model=model)


def test_split_counts_v1_demonstrations_as_training_data(write_dataset, write_run):
    expert_path, eval_path = (
        write_dataset("experts", make_questions(9, 500)),
        write_dataset("eval", make_questions(3, 500)),
    )
    model = write_run(
        "parent", write_dataset("a", make_questions(9)), True, expert_dataset=(expert_path,), eval_dataset=(eval_path,)
    )
    assert len(load_split("arithmetic", eval_dataset=(eval_path,), model=model)[1]) == 3
    with pytest.raises(InputError, match="trained on data with 6 of the 9 prompts"):
        load_split("arithmetic", eval_dataset=(expert_path,), model=model)


def test_split_rejects_run_without_steps_or_eval_prompts(write_dataset):
    with pytest.raises(InputError, match=r"too few prompts.*--eval-dataset"):
        load_split(write_dataset("a", make_questions(2)), steps=0)


def test_split_allows_prompts_of_parent_run_without_labels(write_dataset, write_run):
    path = write_dataset("a", make_questions(9))
    model = write_run("ttrl", path, keep_shared=True, eval_dataset=(path,))
    assert len(load_split("arithmetic", eval_dataset=(path,), model=model)[1]) == 9


def test_split_recognizes_in_memory_rows_of_parent_run(write_run):
    rows = [{"prompt": text, "answer": "c"} for text in make_questions(9)]
    assert load_split(rows, model=write_run("parent", rows, eval_every=0))[1] == []


@pytest.mark.parametrize("is_v1", [False, True])
@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text('{"prompt": "new"}')])
def test_split_detects_overlap_after_parent_data_changes(write_dataset, write_run, is_v1, change):
    path, eval_path = write_dataset("a", make_questions(50)), write_dataset("eval", make_questions(10, 45))
    model = write_run("parent", path, is_v1, eval_every=0)
    change(Path(path))
    message = "moved or changed.*Restore .*a.jsonl, or copy the model" if is_v1 else "with 5 of the 10 prompts"
    with pytest.raises(InputError, match=message):
        load_split("arithmetic", eval_dataset=(eval_path,), model=model)


def test_split_excludes_training_data_of_deleted_parent_run(write_dataset, write_run, tmp_path):
    path = write_dataset("a", make_questions(9))
    child = write_run(
        "child", write_dataset("b", make_questions(9, 500)), model=write_run("parent", path, eval_every=0), eval_every=0
    )
    shutil.rmtree(tmp_path / "parent")
    assert load_split(path, model=child)[1] == []


PROBLEMS = [f"{verb} {n} + {n + 1}{end}" for n in range(1, 6) for verb, end in [("Compute", "."), ("What is", "?")]]
LONG_PROBLEMS = [f"Ada has {n} apples and gets two more from Bob. How many has she now?" for n in range(10)]
INSTRUCTIONS = ["Solve this step by step.\n\n{}\n\nBox the answer.", 'Problem: "{}" Think first.', "{} ="]


def make_rows(texts, instruction="{}"):
    return [{"prompt": instruction.format(text), "answer": text[-9:]} for text in texts]


@pytest.mark.parametrize("eval_instruction", ["{}", "Question: {} Answer:"])
@pytest.mark.parametrize("instruction", INSTRUCTIONS)
def test_split_excludes_eval_problems_inside_fixed_instruction(instruction, eval_instruction):
    rows, eval_rows = make_rows(PROBLEMS, instruction), make_rows(PROBLEMS[:4], eval_instruction)
    assert get_texts(load_split(rows, eval_dataset=(eval_rows,))[0]) == [row["prompt"] for row in rows[4:]]
    assert len(load_split(rows, eval_dataset=(eval_rows,), record={"keep_shared": False})[0]) == 10  # a stored run


def test_split_excludes_long_eval_problem_inside_any_instruction():
    rows = [row for instruction in INSTRUCTIONS for row in make_rows(LONG_PROBLEMS, instruction)]
    train_prompts, _ = load_split(rows, eval_dataset=(make_rows(LONG_PROBLEMS[:1]),))
    assert len(train_prompts) == 27 and not any("has 0" in text for text in get_texts(train_prompts))


def test_split_keeps_different_problems_with_shared_text():
    rows = [{"prompt": f"Reverse {word}", "answer": word[::-1]} for word in ("ab", "cd")]
    eval_rows = [{"prompt": f"Capitalize {word}", "answer": word.upper()} for word in ("ab", "cd")]
    assert len(load_split(rows, eval_dataset=(eval_rows,))[0]) == 2
    rows, eval_rows = ([{"prompt": f"Is {n} {word}?", "answer": "yes"} for n in (3, 5)] for word in ("odd", "prime"))
    assert len(load_split(rows, eval_dataset=(eval_rows,))[0]) == 2
    assert len(load_split(make_rows(["2 + 3 + 4", "1 * 2 + 3"]), eval_dataset=(make_rows(["2 + 3"]),))[0]) == 2


def test_split_excludes_held_out_problems_from_other_datasets():
    train_prompts, held_out = load_split(make_rows(LONG_PROBLEMS), make_rows(LONG_PROBLEMS, INSTRUCTIONS[0]))
    held_out_problems = [problem for problem in LONG_PROBLEMS if any(problem in prompt.text for prompt in held_out)]
    assert held_out_problems
    assert not any(problem in prompt.text for problem in held_out_problems for prompt in train_prompts)


@pytest.mark.parametrize(
    ("parent_template", "template"), [(None, "{prompt} ="), ("Q: {prompt}", None), ("Q: {prompt}", "{prompt} =")]
)
def test_split_detects_parent_prompts_under_another_template(write_dataset, write_run, parent_template, template):
    path = write_dataset("a", make_questions(9))
    model = write_run("parent", path, eval_every=0, prompt_template=parent_template)
    with pytest.raises(InputError, match="trained on data with 1 of the 1 prompts"):
        load_split("arithmetic", eval_dataset=(write_dataset("b", ["q 3"]),), model=model, prompt_template=template)
    assert load_split(path, model=model, prompt_template=template)[1] == []


@pytest.mark.parametrize(("parent_instruction", "instruction"), [(INSTRUCTIONS[0], "{}"), ("{}", INSTRUCTIONS[0])])
def test_split_detects_parent_problems_inside_fixed_instruction(write_run, parent_instruction, instruction):
    model = write_run("parent", make_rows(PROBLEMS[:6], parent_instruction), eval_every=0)
    with pytest.raises(InputError, match="trained on data with 6 of the 10 prompts"):
        load_split("arithmetic", eval_dataset=(make_rows(PROBLEMS, instruction),), model=model)


def test_split_reports_duplicates_and_keeps_their_columns(capsys):
    rows = [row | {"index": index} for index, row in enumerate(make_rows(["a", "b c"]) * 3)]
    train_prompts, _ = load_split(rows, eval_every=0)
    assert "4 of 6 rows repeat" in capsys.readouterr().err
    assert [(prompt.row["index"], len(prompt.ids)) for prompt in train_prompts] == list(enumerate([1, 2] * 3))
