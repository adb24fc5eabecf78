import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pbprior
from pbprior import PBPriorError, SplitDataModule
from pbprior.base.errors import collecting
from pbprior.bounds.rates import INVALID
from pbprior.data.names import Spelling
from pbprior.data.readers import predictions
from pbprior.data.tables.shape import Request

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "with an index.csv": lambda frame, path: frame.to_csv(path),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False, quoting=1),
    "json": lambda frame, path: frame.to_json(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.rename(columns=str).to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
CLASSES = [
    [0, 1, 2],
    [False, True],
    [-1.0, 0.5, 1.0],
    [2**60, 2**60 + 1, 2**60 + 2],
    ["y", "p", "g"],
    ["007", "07", "7"],
    ["2E1", "20", "1e999"],
    ["NA", "None", "EU"],
    ["+", "-", "#1"],
    ["Köln", "a, b", 'say "x"; y'],
    ["two\nlines", "tab\tbed", "Total"],
    ["250.1", "250.10", "401.9"],
]
GROUPS = [int, lambda n: 2**62 + n, "{:05}".format, "{}e999".format, "ü;{}".format, lambda n: n / 4]
HEADERS = [(0, 1, 2), ("y", "p", "g"), ("True label", "a;b", "é,\t1")]
NOTES = ["", "first; second\nthird; fourth", "f() {\n\ta := 1\n}", '5" , "x"', "\t|\t|;;;;"]


def read(path, *names, verbatim=False):
    options = dict.fromkeys(("label", "prediction", "score", "group"))
    options |= zip(("label", "prediction", "group", "score"), map(str, names), strict=False)
    columns = predictions.read(path, options, Request(), None)
    return replace(columns, spelling=Spelling(verbatim=verbatim)).sample()


def from_python(labels, answers=None, groups=None, **declared):
    return predictions.Columns(
        "", labels, answers, None, groups, spelling=Spelling(**declared)
    ).sample()


def written(tmp_path, rows, separator=","):
    (tmp_path / "t.csv").write_text("\n".join(separator.join(map(str, row)) for row in rows))
    return tmp_path / "t.csv"


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    form=st.sampled_from(list(WRITERS)),
    classes=st.sampled_from(CLASSES),
    group=st.sampled_from(GROUPS),
    header=st.sampled_from(HEADERS),
    note=st.sampled_from(NOTES),
    unanswered=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_a_file_gives_the_counts_of_its_arrays_or_says_why_not(
    tmp_path_factory, form, classes, group, header, note, unanswered, seed
):
    random, rows = np.random.default_rng(seed), np.arange(48)
    truth, answers = rows % len(classes), random.integers(0, len(classes), 48)
    answers[random.choice(48, unanswered, replace=False)] = INVALID
    columns = (
        [classes[number] for number in truth],
        pd.array([None if number == INVALID else classes[number] for number in answers]),
        [group(row // 2) for row in rows.tolist()],
    )
    frame = pd.DataFrame(dict(zip(header, columns, strict=True)) | ({"x": note} if note else {}))
    WRITERS[form](frame, path := tmp_path_factory.getbasetemp() / f"table.{form}")

    verbatim = classes[0] in ("007", "NA", "250.1")
    samples = [from_python(*columns, verbatim=verbatim)]
    if "250.10" in classes or (form == "xlsx" and (2**60 in classes or group(0) == 2**62)):
        with pytest.raises(PBPriorError, match=r"250\.1 and 250\.10|may have been rounded"):
            read(path, *header)
    else:
        samples.append(read(path, *header, verbatim=verbatim))
    for sample in samples:
        numbers = np.append(sample.labels[: len(classes)], INVALID)
        assert len(set(numbers)) - 1 == len(sample.classes) == len(classes)
        assert sample.labels.tolist() == numbers[truth].tolist()
        assert sample.answers.tolist() == numbers[answers].tolist()
        assert sample.groups.tolist() == (rows // 2).tolist()


def test_rows_that_equal_a_header_of_numbers_are_examples(tmp_path):
    sample = read(written(tmp_path, [(0, 1)] * 31 + [(1, 1)] * 70), 0, 1)
    assert Counter(zip(sample.labels, sample.answers, strict=True)) == {(0, 1): 30, (1, 1): 70}


@pytest.mark.parametrize("no_yes", [("0.0", "1.0"), ("0,0", "1,0"), ("False", "TRUE")])
def test_spellings_of_a_number_are_one_class_in_either_column(tmp_path, no_yes):
    path = written(tmp_path, [("y", "p"), *[(0, no_yes[0]), (1, no_yes[1])] * 20], ";")
    for sample in (
        read(path, "y", "p"),
        read(path, "p", "y"),
        from_python([0, 1] * 20, no_yes * 20),
    ):
        assert sample.labels.tolist() == sample.answers.tolist() == [0, 1] * 20


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *(((word, word, 1, 0), "label is missing.*row 42") for word in ("NA", "Nan", "#DIV/0!")),
        ((1, 1, "NULL", 0), r"group is missing.*row 42 \(NULL\)"),
        ((1, 1, "1.23457E+11", 0), "may have been rounded"),
        ((250.1, "250.10", 1, 0), "both 250.1 and 250.10"),
        ((1, 1, 1, "tensor(0.5)"), r"'tensor\(0.5\)' in row 42"),
        ((1, 1, 1, ""), "empty, first in row 42"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, row, message):
    path = written(tmp_path, ["ypgs", *((n % 2, n % 2, n, 0.5) for n in range(40)), row])
    with pytest.raises(PBPriorError, match=message):
        read(path, *"ypgs")


@pytest.mark.parametrize(
    ("labels", "groups", "setting"),
    [
        *((["a", other], None, "verbatim") for other in ("NA", "None", "a ", "a.", "\uff41")),
        (["no", "No"], None, "case_sensitive"),
        ([0, 1], ["P42", "p42"], "case_sensitive"),
        *(([0, 1], [42, other], "verbatim") for other in ("00042", "42.0", " 42", "#42", "NA")),
        *(([0, 1], ["P42", other], "verbatim") for other in ("P42 ", "P-042", "P42.")),
    ],
)
def test_what_may_be_misread_needs_a_declaration(labels, groups, setting):
    labels, groups = labels * 20, groups and [*groups, *(f"g{n}" for n in range(38))]
    with pytest.raises(PBPriorError, match=f"--data.{setting} true"):
        pbprior.evaluate(labels, labels, group=groups)
    found = pbprior.evaluate(labels, labels, group=groups, **{setting: True})
    assert (found.m, len(found.data["classes"])) == (40, 2)
    data = np.arange(40.0)[:, None], labels
    with pytest.raises(PBPriorError, match=f"--data.{setting} true"):
        SplitDataModule.from_dataset(data, group=groups)
    assert SplitDataModule.from_dataset(data, group=groups, **{setting: True}).m == 40


def test_groups_that_only_look_alike_get_no_warning():
    groups = ["1-23", "12-3", "1.05", "1.5", "-5", "5", "50", "Nan", *map(str, range(100, 132))]
    with collecting() as warnings:
        assert (from_python([0, 1] * 20, None, groups).groups.max(), warnings) == (39, [])


def test_an_answer_that_is_no_class_is_an_error_and_takes_no_delta():
    labels = ["no", "yes"] * 50
    with pytest.warns(UserWarning, match="4 predictions are missing or no class"):
        stray = pbprior.evaluate(labels, [None, "unsure", "Not", np.nan, *labels[4:]])
    assert stray.claims == pbprior.evaluate(labels, ["yes", "no"] * 2 + labels[4:]).claims
    with pytest.raises(PBPriorError, match="both 'yes' and 'Yes'"):  # It would spare the precision.
        pbprior.evaluate(labels, ["Yes", *labels[1:]])


def test_evaluate_has_no_limit_on_classes_but_knows_a_score():
    for labels in (np.arange(12_000), [f"{n}.1" for n in range(100)], ["only"] * 30):
        found = pbprior.evaluate(labels, labels, ["error"])
        assert found.bound == pytest.approx(1 - 0.05 ** (1 / len(labels)))
    scores, classes = np.linspace(0, 1, 100).round(2), np.arange(100) // 50
    with pytest.raises(PBPriorError, match="label looks continuous"):
        pbprior.evaluate(scores, classes)
    with pytest.raises(PBPriorError, match="Probabilities belong in --score"):
        pbprior.evaluate(classes, scores)


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
        lambda values: list(torch.tensor(values, dtype=torch.float, requires_grad=True)),
        lambda values: torch.tensor(values)[:, None],
        lambda values: pd.Series(values, dtype="category"),
        lambda values: pd.Series(values, dtype="UInt8"),
        lambda values: np.array(values, ">i4"),
        pd.DataFrame,
    ],
)
def test_any_container_gives_the_same_sample(convert):
    columns = [0, 1] * 20, [1, 1] * 20, list(range(40)), list(range(20)) * 2
    sample = predictions.Columns("", *map(convert, columns)).sample()
    found = sample.labels, sample.answers, sample.scores, sample.groups
    assert tuple(array.tolist() for array in found) == columns


def test_unused_parquet_columns_stay_unread_unless_they_look_like_groups(tmp_path, monkeypatch):
    rows = np.arange(100)
    frame = pd.DataFrame({"y": rows % 2, "p": 1, "visit": rows // 5, "noise": np.sin(rows)})
    frame.assign(image=b"\x89PNG", vector=[[0.5, 1]] * 100).to_parquet(tmp_path / "t.parquet")
    asked, original = [], pyarrow.parquet.ParquetFile.read
    monkeypatch.setattr(
        pyarrow.parquet.ParquetFile, "read", lambda f, c: asked.extend(c) or original(f, c)
    )
    read(tmp_path / "t.parquet", "y", "p")
    assert asked == ["y", "p", "visit"]
    with pytest.raises(PBPriorError, match=re.escape("y, p, visit, noise, image, vector")):
        read(tmp_path / "t.parquet", "y", "guess")
