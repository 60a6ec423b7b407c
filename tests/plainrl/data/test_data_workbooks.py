"""Workbooks and their number formats."""

import random
from datetime import date, datetime, time, timedelta

import pytest
from openpyxl import Workbook

from plainrl import InputError
from plainrl.data.columns import ReadOptions
from plainrl.data.loading import load_rows
from plainrl.data.number_formats import format_number

ACCOUNTING_FORMAT = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
DISPLAYED_VALUES = [
    (0.25, "0%", "25%"),
    (-0.1234, "0.0%", "-12.3%"),
    (10 / 3, "0.00", "3.33"),
    (2.675, "0.00", "2.68"),
    (2.5, "0", "3"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.0#", ".5"),
    (7, "000", "007"),
    (5.5, "@", "5.5"),
    (1234567, "#,##0", "1,234,567"),
    (1234567, '0.0,,"M"', "1.2M"),
    (1234.5, "#,##0.00 [$€-407]", "1,234.50 €"),
    (-5, '"$"0.00', "-$5.00"),
    (-5, "0;[Red]-0", "-5"),
    (1234.5, ACCOUNTING_FORMAT, "$1,234.50"),
    (-5, ACCOUNTING_FORMAT, "$(5.00)"),
    (0, ACCOUNTING_FORMAT, "$-"),
    (3.25, 'General" kg"', "3.25 kg"),
    (12345, "0.00E+00", "1.23E+04"),
    (0, "0.00E+00", "0.00E+00"),
    (0.75, "# ?/?", "3/4"),
    (7 / 3, "# ??/??", "2 1/3"),
    (0.5, "?/8", "4/8"),
    (True, "General", "TRUE"),
    (date(2024, 3, 4), "mm-dd-yy", "2024-03-04"),
    (date(2024, 3, 4), "d-mmm-yy", "4-Mar-24"),
    (datetime(2024, 3, 4, 15, 5), "[$-409]dd/mm/yyyy h:mm AM/PM;@", "04/03/2024 3:05 PM"),
    (time(9, 40), "h:mm", "9:40"),
    (timedelta(hours=30, minutes=2), "[h]:mm:ss", "30:02:00"),
]


def write_workbook(directory, number_formats=(), **sheets):
    """Write `sheets`. `number_formats` apply to the second column, below its header."""
    workbook = Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for row_number, number_format in enumerate(number_formats, 2):
            sheet.cell(row_number, 2).number_format = number_format
        sheet["Z1048576"] = " "
    workbook.save(directory / "a.xlsx")
    return str(directory / "a.xlsx")


def load_answers(path, **options):
    return [row["answer"] for row in load_rows(path, ReadOptions(answer_column="answer:verbatim", **options))]


def test_load_rows_reads_sheet_with_known_columns(tmp_path):
    quiz = [
        ["Week 3"],
        ["Question", "Answer"],
        ["a; b, c", 21],
        ["  d\ne", 0.1 + 0.2],
        ["f", 1e-5],
        ["g", "007"],
        ["h"],
    ]
    rows = load_rows(write_workbook(tmp_path, notes=[["Made by Ada"]], quiz=quiz))
    assert [row["prompt"] for row in rows] == ["a; b, c", "  d\ne", "f", "g", "h"]
    assert [row["answer"] for row in rows] == ["21", "0.3", "0.00001", "007", None]
    with pytest.raises(InputError, match="the sheets train, test all contain data"):
        load_rows(write_workbook(tmp_path, train=quiz, test=quiz))


def test_load_rows_applies_number_formats(tmp_path):
    values, number_formats, expected = zip(*DISPLAYED_VALUES)
    path = write_workbook(tmp_path, number_formats, quiz=[["prompt", "answer"], *(["a", value] for value in values)])
    assert load_answers(path) == list(expected)
    assert load_answers(path, is_legacy=True)[:3] == ["0.25", "-0.1234", "3.33333333333333"]


@pytest.mark.parametrize("number_format", ["[>100]0;0.0", "000-0000", "##0.0E+0"])
def test_load_rows_rejects_unsupported_number_format(tmp_path, number_format):
    with pytest.raises(InputError, match=r"cell B2: the number format .* save the sheet as CSV"):
        load_rows(write_workbook(tmp_path, [number_format], quiz=[["prompt", "answer"], ["a", 5]]))


def test_format_number_matches_python_formatting():
    rng = random.Random(0)
    for _ in range(500):
        value, precision = rng.choice((1, -1)) * 10 ** rng.uniform(0, 7), rng.randint(1, 3)
        assert format_number(value, "#,##0." + "0" * precision) == f"{value:,.{precision}f}"
        assert format_number(value, "0." + "0" * precision + "%") == f"{value:.{precision}%}"
        assert format_number(value, "0." + "0" * precision + "E+00") == f"{value:.{precision}E}"
