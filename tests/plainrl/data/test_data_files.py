"""File formats, column detection and the `plainrl data` command."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from plainrl import InputError
from plainrl.cli.data import main
from plainrl.data import files, limits
from plainrl.data.columns import ReadOptions
from plainrl.data.loading import EVAL_SPLITS, get_source_names, load_rows
from plainrl.data.rows import ORIGINAL_COLUMNS, get_original_columns, try_parse_literal

ROOT = Path(__file__).parents[3]
PUBLIC_DATA = ROOT.parent / "shared" / "data"
USER = {"role": "user", "content": "2+2?"}
REPLY = {"role": "assistant", "content": "It is \\boxed{4}."}


def to_jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_rows(path):
    return [row for _, row in files.read_rows_with_locations(path, {"prompt"})]


def get_pairs(rows):
    return [(row["prompt"], row["answer"]) for row in rows]


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write_file


def serialize_randomly(rng, rows):
    """Return a file name and its bytes, with a random format, dialect, encoding and compression."""
    header = [rng.choice((str.lower, str.upper, str.title))(name) for name in ("question", "final answer")]
    objects = [dict(zip(header, row)) for row in rows]
    suffix = rng.choice((".jsonl", ".json", ".csv", ".tsv"))
    if suffix == ".jsonl":
        text = "".join(to_jsonl(row) + rng.choice(("", "\n", "  \n")) for row in objects)
    elif suffix == ".json":
        text = json.dumps(rng.choice((objects, {"data": objects})), ensure_ascii=False, indent=rng.choice((None, 2)))
        text = rng.choice((text, to_jsonl(*objects)))
    else:
        buffer, padding = io.StringIO(), [""] * rng.randrange(3)
        delimiter = "\t" if suffix == ".tsv" else rng.choice(",;")
        quoting = rng.choice((csv.QUOTE_MINIMAL, csv.QUOTE_ALL))
        writer = csv.writer(buffer, delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writerows(rng.choice(([], [["Quiz, week 3; draft"], []], [["Made by", "Ada", "today"]])))
        for row in [header, *rows]:
            writer.writerows([[*row, *padding], *rng.choice(([], [[]], [["", ""]]))])
        text = buffer.getvalue()
    encoding = rng.choice(("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"))
    data = text.replace("\n", rng.choice(("\n", "\r\n", "\r"))).encode(encoding)
    return rng.choice(((f"rows{suffix}", data), (f"rows{suffix}.gz", gzip.compress(data))))


@pytest.mark.parametrize("seed", range(60))
def test_load_rows_is_independent_of_file_format(write_file, seed):
    rng = random.Random(seed)
    pieces = ["a", "café", "€5", " ", ",", ";", "\t", "|", '"', "'", "\n", "\\", "{", "]", "|input|output|"]
    answers = ["007", "1,000", "NA", "null", "1.50", "1e3", "TRUE", "-0", "1;2", '"x"', "\\frac{1}{2}"]
    rows = [(f"Q{''.join(rng.choices(pieces, k=8))}?", rng.choice(answers)) for _ in range(rng.randint(1, 30))]
    assert get_pairs(load_rows(write_file(*serialize_randomly(rng, rows)))) == rows


@pytest.mark.parametrize("seed", range(60))
def test_load_rows_returns_valid_rows_or_one_line_error_for_corrupt_file(write_file, seed):
    rng = random.Random(seed)
    name, data = serialize_randomly(rng, [(f"Is {i}, café?", str(i)) for i in range(5)])
    start = rng.randrange(len(data))
    path = write_file(name, data[:start] + rng.randbytes(rng.randrange(4)) + data[start + rng.choice((1, 5, 10**6)) :])
    try:
        assert all(row["prompt"].strip() for row in load_rows(path))
    except InputError as error:
        assert path in str(error) and "\n" not in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', "a.jsonl, line 3, column 15: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n"b"\n', "a.jsonl, line 2: a row must be an object"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": " "}\n', "line 2: the prompt .* is empty"),
        ("a.jsonl", '{"prompt": 5}\n', "line 1: the prompt .* not int"),
        ("a.jsonl", '{"prompt": [{"from": "human"}]}\n', 'line 1: the prompt .* "role"'),
        ("a.jsonl", '{"prompt": "a\\ud83d"}\n', "line 1: the prompt .* surrogate"),
        ("a.jsonl", to_jsonl({"prompt": [REPLY]}), "line 1: the prompt .* is empty"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "a.json, line 3, column 11"),
        ("a.json", '[{"prompt": "a"}, {"prompt": null}]', "a.json, row 2: the prompt"),
        ("a.csv", 'Title\nprompt,answer\n"a\nb",1\nc,1,000\n', "line 5: the header has 2 cells and this row 3"),
        ("a.csv", "prompt,answer,\na,1,000\n", "line 2: the header has 2 cells and this row 3"),
        ("a.csv", "prompt,answer\na,1\nb\n", "line 3: the header has 2 cells and this row 1"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "a.csv, line 2: unexpected end"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "two columns are named 'answer'"),
        ("a.csv", "prompt,answer\na,1\nTotal:,1\n\n", "line 3: the last row is a spreadsheet's total"),
        ("a.csv", "```csv\nprompt,answer\na,1\n```\n", "line 4: .* this row 1: .*```"),
        ("a.jsonl", '// quiz\n{"prompt": "a"}\n', "line 1, column 1: not valid JSON at '// quiz'"),
        ("a.json", '{"question": {"0": "a"}, "answer": {"0": "b"}}', 'by column.*orient="records"'),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR", "save it as UTF-8"),
        ("a.csv", "Quiz\nfrage;antwort\na;1\n", "no prompt column.*'frage', 'antwort'.*--prompt-column"),
        ("a.csv", "Question,Problem\na,b\n", "could be 'Question' or 'Problem'.*--prompt-column"),
        ("a.csv", "prompt,target,label\na,1,2\n", "could be 'target' or 'label'.*--answer-column"),
        ("a.parquet", "prompt\na\n", "cannot read .*a.parquet"),
        ("a.jsonl.gz", "{}", "cannot read .*a.jsonl.gz"),
        ("a.xlsx", "PK", "cannot read .*a.xlsx"),
        ("a.docx", "PK", "must end in one of .jsonl"),
        ("a.json", "", "has no rows"),
        ("a.json", '{"question": ["a", "b"], "answer": ["1", "2"]}', "by column"),
        ("a.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "several lists of rows"),
        ("a.json", '{"q1": {"prompt": "a"}, "q2": {"prompt": "b"}}', "rows by their id"),
    ],
)
def test_load_rows_reports_location_and_reason_for_invalid_file(write_file, name, content, message):
    with pytest.raises(InputError, match=message):
        load_rows(write_file(name, content))


@pytest.mark.parametrize(("spec", "message"), [("no/such.jsonl", "No such file"), ("countdwn", "built-in.*countdown")])
def test_load_rows_rejects_unknown_spec(spec, message):
    with pytest.raises(InputError, match=message):
        load_rows(spec)


def test_load_rows_limits_nesting(write_file):
    def make_nested_row(depth):
        return '{"prompt": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert get_pairs(load_rows(write_file("a.jsonl", make_nested_row(50)))) == [("a", None)]
    for depth in (51, 100_000):
        with pytest.raises(InputError, match="line 1: the row is nested"):
            load_rows(write_file("a.jsonl", make_nested_row(depth)))
    assert len(load_rows(write_file("a.csv", "prompt\n" + "a" * 200_000))[0]["prompt"]) == 200_000


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "a b", "question": "b", "answer": 51}, "a b", "51"),
        ({"prompt": "a ", "answer": 51.0}, "a ", "51.0"),
        ({"prompt": "a", "answer": 0}, "a", "0"),
        ({"prompt": "a", "answer": 1e-5}, "a", "0.00001"),
        ({"prompt": "a", "answer": ["x", 2]}, "a", '["x", 2]'),
        ({"prompt": "a"}, "a", None),
        ({"question": "a", "answer": "2 * 500 = 1000\n#### 1,000"}, "a", "1,000"),
        ({"problem": "a", "solution": "so \\boxed{1}", "answer": "\\boxed{2}"}, "a", "\\boxed{2}"),
        ({"problem": "a", "solution": "\\boxed{1}, no: $\\boxed{\\{2^{3}}$."}, "a", "\\{2^{3}"),
        ({"prompt": [USER], "solution": "$4$"}, [USER], "$4$"),
        ({"prompt": json.dumps([USER])}, [USER], None),
        ({"messages": [USER, REPLY]}, [USER], "4"),
        ({"prompt": [USER, REPLY, USER, REPLY], "answer": "5"}, [USER, REPLY, USER], "5"),
    ],
)
def test_load_rows_detects_prompt_and_answer(write_file, row, prompt, answer):
    assert get_pairs(load_rows(write_file("a.jsonl", to_jsonl(row)))) == [(prompt, answer)]


def test_load_rows_reads_verl_parquet(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    row = {
        "data_source": "openai/gsm8k",
        "prompt": [USER],
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"index": 0, "answer": "2+2=4 #### four", "question": "2+2?"},
    }
    parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist([row]), tmp_path / "a.parquet")
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "a.parquet").read_bytes()))
    for name in ("a.parquet", "a.parquet.gz"):
        assert load_rows(str(tmp_path / name)) == [row | {"answer": "4", ORIGINAL_COLUMNS: row}]
    assert get_pairs(
        load_rows(str(tmp_path / "a.parquet"), ReadOptions("extra_info.question", "extra_info.answer"))
    ) == [("2+2?", "four")]


def test_load_rows_applies_column_flags(write_file):
    path = write_file("a.csv", "Quiz, week 3\nFrage;Antwort;answer key\nWas, bitte?;007;x\n")
    assert get_pairs(load_rows(path, ReadOptions("frage", "Antwort"))) == [("Was, bitte?", "007")]
    with pytest.raises(InputError, match=r"no column 'truth'.*'Frage', 'Antwort'.*--answer-column"):
        load_rows(path, ReadOptions("Frage", "truth"))
    with pytest.raises(InputError, match="both prompt and answer"):
        load_rows(path, ReadOptions("Antwort", "Antwort"))


def test_header_detection_ignores_table_inside_prompt(write_file):
    prompt = "Continue:\n|input|output|label|\n|1|2|3|"
    assert get_pairs(load_rows(write_file("a.csv", f'prompt\n"{prompt}"\n'))) == [(prompt, None)]


def test_load_rows_keeps_commas_in_single_column_tsv(write_file):
    assert get_pairs(load_rows(write_file("a.tsv", "prompt\nHello, world\n"))) == [("Hello, world", None)]


def test_load_rows_keeps_other_columns_and_reports_empty_answers(write_file, capsys):
    path = write_file(
        "a.jsonl", to_jsonl({"question": "a", "answer": None}, {"question": "b", "answer": 2, "tags": [1]})
    )
    rows = load_rows(path)
    assert [row.pop(ORIGINAL_COLUMNS) for row in rows] == read_rows(path)
    assert rows == [
        {"question": "a", "prompt": "a", "answer": None},
        {"question": "b", "prompt": "b", "answer": "2", "raw_answer": 2, "tags": [1]},
    ]
    assert "'answer' is empty in 1 row(s), first at line 1" in capsys.readouterr().err
    assert read_rows(path)[0] == {"question": "a", "answer": None}


def test_mbpp_prompt_includes_one_test_and_no_code(write_file):
    row = {
        "text": "Add.",
        "code": "def add(a, b): ...",
        "test_list": ["assert add(1, 2) == 3", "assert add(0, 0) == 0"],
    }
    assert get_pairs(load_rows(write_file("a.jsonl", to_jsonl(row)))) == [
        ("Add.\nYour code should pass tests such as:\nassert add(1, 2) == 3", None)
    ]
    assert get_pairs(load_rows(write_file("a.jsonl", to_jsonl(row | {"test_list": ["assert add(1, 2) == 3"]})))) == [
        ("Add.", None)
    ]


def test_load_rows_reads_directory_in_hub_format(write_file, tmp_path, monkeypatch, capfd):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    configs = {"main": ["train", "test"], "lone": ["test"], "odd": ["easy", "hard"]}
    card = []
    for config, splits in configs.items():
        card.append(
            {"config_name": config, "data_files": [{"split": s, "path": f"{config}/{s}.jsonl"} for s in splits]}
        )
        for split in splits:
            write_file(
                f"set/{config}/{split}.jsonl", to_jsonl({"question": f"{config} {split}", "answer": "so #### 7"})
            )
    write_file("set/README.md", f"---\nconfigs: {json.dumps(card)}\n---\n")
    dataset_directory = tmp_path / "set"
    assert get_pairs(load_rows(f"{dataset_directory}:main")) == [("main train", "7")]
    assert get_pairs(load_rows(f"{dataset_directory}:main", splits=EVAL_SPLITS)) == [("main test", "7")]
    assert get_pairs(load_rows(f"{dataset_directory}:main:test")) == [("main test", "7")]
    assert get_pairs(load_rows(f"{dataset_directory}:lone")) == [("lone test", "7")]
    for spec, message in [(":odd", "splits easy, hard"), (":mian", "mian.*main"), (":main:dev", "dev.*train")]:
        with pytest.raises(InputError, match=message):
            load_rows(f"{dataset_directory}{spec}")
    assert capfd.readouterr() == ("", "")


def test_get_source_names_strips_splits_and_numbers_duplicates():
    specs = ["gsm8k/train.jsonl", "x/math_test.csv.gz", "x/contest.json", "openai/gsm8k:main:test", "countdown"]
    assert get_source_names(specs) == ["gsm8k", "math", "contest", "gsm8k-2", "countdown"]
    assert get_source_names(["reasoning-gym:chain_sum:size=5"]) == ["chain_sum"]


def test_data_command_avoids_torch_import_and_ignores_locale():
    command = [sys.executable, "-X", "importtime", "-m", "plainrl", "data", "examples/questions.csv"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.decode().splitlines()}
    assert process.returncode == 0 and "chardet" in imported and not imported & {"torch", "transformers"}
    rows = [json.loads(line) for line in process.stdout.splitlines()]
    assert len(rows) == 10 and "café" in rows[0]["prompt"]
    assert rows[1] == {"prompt": "What is 25 times 40?", "answer": "1,000"}


def test_load_rows_names_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym.factory", None)
    with pytest.raises(InputError, match=r"pip install reasoning-gym$"):
        load_rows("reasoning-gym:chain_sum")


def test_data_command_escapes_control_characters_and_reports_errors(write_file, capfd):
    main([write_file("a.jsonl", to_jsonl({"question": "é\x1b[2J\x9b", "answers": ["x", "y"]}))])
    sys.stdout.flush()
    assert capfd.readouterr().out == '{"prompt": "é\\u001b[2J\\u009b", "answer": "x", "accepted_answers": ["x", "y"]}\n'
    with pytest.raises(SystemExit, match=r"error: .* has no rows"):
        main([write_file("a.jsonl", "")])


@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_load_rows_decodes_unicode_without_warnings(write_file, capsys, caplog, encoding, byte_order_mark):
    path = write_file("a.csv", f"{byte_order_mark}prompt,answer\n½ of 二?,1\n".encode(encoding))
    assert get_pairs(load_rows(path)) == [("½ of 二?", "1")]
    assert capsys.readouterr().err == "" and not caplog.records


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "A café sells ½ a cake for 3 €. What does a whole one cost?"),
        ("cp1251", "Сколько будет два плюс три?"),
        ("cp1250", "Příliš žluťoučký kůň běží přes řeku. Kolik má nohou?"),
        ("gbk", "小明有三个苹果和两个梨。他一共有多少个水果?"),
    ],
)
def test_load_rows_detects_legacy_encoding_from_entire_file(write_file, capsys, encoding, question):
    text = "prompt,answer\n" + f"{question},5\n" * 2
    assert get_pairs(load_rows(write_file("a.csv", text.encode(encoding)))) == [(question, "5")] * 2
    late_non_ascii = "prompt\n" + f"{'Plain words. ' * 100}\n" * 200 + question
    assert load_rows(write_file("a.csv", late_non_ascii.encode()))[-1]["prompt"] == question
    assert capsys.readouterr().err == ""


def test_load_rows_finds_row_list_in_json_object(write_file):
    document = {
        "text": "A quiz",
        "tags": ["x"],
        "rows": [{"question": "a", "answer": 1}, {"question": "b", "answer": 2}],
    }
    assert get_pairs(load_rows(write_file("a.json", json.dumps(document)))) == [("a", "1"), ("b", "2")]


def test_load_rows_reads_json_object_as_single_row(write_file):
    assert get_pairs(load_rows(write_file("a.json", json.dumps({"messages": [USER, REPLY]})))) == [([USER], "4")]


def test_load_rows_drops_null_tool_arguments_from_arrow(tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [[{"function": {"name": "f", "arguments": arguments}}] for arguments in ({"a": 1}, {"b": 2})]
    rows = [{"prompt": [USER, REPLY | {"tool_calls": call}, USER]} for call in calls]
    table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    for spec in (str(tmp_path / "a.parquet"), datasets.Dataset(table)):
        assert [row["prompt"] for row in load_rows(spec)] == [row["prompt"] for row in rows]


def test_load_rows_does_not_modify_in_memory_rows():
    rows = [{"question": "a", "answer": "so #### 7"}]
    assert get_pairs(load_rows(rows)) == [("a", "7")] and rows == [{"question": "a", "answer": "so #### 7"}]
    assert get_source_names([rows, rows]) == ["rows", "rows-2"]
    with pytest.raises(InputError, match="rows, row 2: a row must be an object"):
        load_rows([*rows, "b"])


def test_load_rows_uses_linear_memory_with_distinct_keys_per_row():
    def measure_peak_memory(count):
        rows = [{"prompt": "a", "answer": "1", f"note_{n}": "x"} for n in range(count)]
        tracemalloc.start()
        load_rows(rows)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(2000) < 5 * measure_peak_memory(500)


@pytest.mark.skipif(not PUBLIC_DATA.exists(), reason="needs local copies of GSM8K, MATH-500, IFEval and MBPP")
def test_load_rows_reads_public_datasets_unchanged():
    gsm8k = load_rows(str(PUBLIC_DATA / "gsm8k/train.jsonl")) + load_rows(str(PUBLIC_DATA / "gsm8k/test.jsonl"))
    assert len(gsm8k) == 7473 + 1319 and sum("," in row["answer"] for row in gsm8k) == 93
    assert all(row["answer"].replace(",", "").lstrip("-").isdigit() for row in gsm8k)
    math500 = PUBLIC_DATA / "math500/test.jsonl"
    assert get_pairs(load_rows(str(math500))) == [(row["problem"], row["answer"]) for row in read_rows(math500)]
    ifeval = PUBLIC_DATA / "ifeval/input_data.jsonl"
    assert get_pairs(load_rows(str(ifeval))) == [(row["prompt"], None) for row in read_rows(ifeval)]
    mbpp = load_rows(str(PUBLIC_DATA / "mbpp/mbpp.jsonl"))
    assert len(mbpp) == 974
    assert all(row["test_list"][0] in row["prompt"] and row["code"].strip() not in row["prompt"] for row in mbpp)


def test_get_original_columns_returns_unchanged_values():
    rows = [{"prompt": [{"from": "human", "value": "a"}], "answer": [76, 25]}, {"prompt": "b", "answer": "1 #### 72"}]
    loaded_rows = load_rows(rows, ReadOptions(template="Q: {prompt}"))
    assert [row["answer"] for row in loaded_rows] == ["[76, 25]", "72"]
    assert list(map(get_original_columns, loaded_rows)) == rows


@pytest.mark.parametrize("seed", range(20))
def test_csv_cells_keep_whitespace(write_file, seed):
    rng = random.Random(seed)
    cells = [["".join(rng.choices(' \t\n,"x', k=4)) + "y" + rng.choice(("", " ", "\n")) for _ in "ab"] for _ in "abc"]
    buffer = io.StringIO()
    csv.writer(buffer).writerows([["prompt", "completion"], *cells])
    assert [list(row.values()) for row in read_rows(write_file("a.csv", buffer.getvalue()))] == cells


def test_padded_csv_keeps_only_quoted_indentation(write_file):
    path = write_file("a.csv", 'prompt , completion\na , b \nc, "  d, e"\n')
    assert read_rows(path) == [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "  d, e"}]
    assert load_rows(path, ReadOptions(is_legacy=True))[1]["completion"] == "d, e"
    assert get_pairs(load_rows(write_file("a.csv", 'prompt,answer\na, "4"\n'))) == [("a", "4")]


@pytest.mark.parametrize("title", ["note\n", "note,draft\n"])
def test_load_rows_names_limit_on_title_lines(write_file, title):
    assert get_pairs(load_rows(write_file("a.csv", title * 20 + "question,answer\na,2\n"))) == [("a", "2")]
    with pytest.raises(InputError, match="at most 20 lines"):
        load_rows(write_file("a.csv", title * 21 + "question,answer\na,2\n"))


@pytest.mark.parametrize(
    ("constant", "suffix", "message"),
    [
        *[("MAX_FILE_BYTES", suffix, "GB") for suffix in (".jsonl", ".parquet", ".json.gz", ".csv.gz", ".xlsx")],
        *[("MAX_ROW_BYTES", suffix, "(line|row) [12]: the row") for suffix in (".jsonl", ".json", ".csv", ".parquet")],
        *[("MAX_ROW_COUNT", suffix, "2,000 (rows|lines)") for suffix in (".jsonl.gz", ".json", ".csv", ".parquet")],
    ],
)
def test_load_rows_rejects_file_over_limit(tmp_path, monkeypatch, constant, suffix, message):
    frame = pytest.importorskip("pandas").DataFrame({"prompt": ["a" * 5000] + ["b"] * 2000})
    path = tmp_path / f"a{suffix}"
    if ".json" in suffix:
        frame.to_json(path, orient="records", lines=".jsonl" in suffix)
    else:
        {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[suffix.split(".")[1]](path)
    assert len(read_rows(path)) == 2001
    monkeypatch.setattr(limits, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(limits, constant, 2000)
    with pytest.raises(InputError, match=message):
        read_rows(path)


def test_load_rows_rejects_large_gzip_without_loading_it(write_file, monkeypatch):
    path = write_file("a.csv.gz", gzip.compress(b"a" * 2**20) * 100)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 50 * 2**20)
    tracemalloc.start()
    with pytest.raises(InputError, match="GB of uncompressed data"):
        load_rows(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10 * 2**20


def test_load_rows_reads_python_containers():
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    rows = [{"prompt": [USER], "answer": "4"}, {"prompt": [USER, REPLY, USER], "answer": None}]
    table = pyarrow.Table.from_pylist(rows)
    for dataset in (pandas.DataFrame(rows), table.to_pandas(), table, table.to_pydict(), iter(rows)):
        assert list(map(get_original_columns, load_rows(dataset))) == rows
    with pytest.raises(InputError, match=r"lists of equal length under its keys \(prompt, answer\)"):
        load_rows({"prompt": ["a", "b"], "answer": ["1"]})


@pytest.mark.parametrize("seed", range(20))
def test_try_parse_literal_reads_python_and_numpy_lists(seed):
    numpy, rng = pytest.importorskip("numpy"), random.Random(seed)
    texts = ["".join(rng.choices(["'", '"', "\\", " ", "\n", "} {", "] [", "é"], k=6)) for _ in range(3)]
    for items in (texts, [USER | {"content": text} for text in texts]):
        assert try_parse_literal(str(items)) == try_parse_literal(str(numpy.array(items, dtype=object))) == items


def test_load_rows_prepends_history():
    row = {"instruction": "2+2?", "history": [["2+2?", REPLY["content"]]], "output": "4"}
    assert load_rows([row])[0]["prompt"] == [USER, REPLY, USER]
    assert load_rows([row], ReadOptions(is_legacy=True))[0]["prompt"] == "2+2?"
    with pytest.raises(InputError, match="omits the column 'history'"):
        load_rows([row | {"history": "Smoker."}])
