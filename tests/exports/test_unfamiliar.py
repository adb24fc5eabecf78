"""`predict` refuses a batch from another distribution, and answers any honest one."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pbprior
from pbprior import PBPriorError
from tests.risks.conftest import QUICK
from tests.support import sample_arrays, write_image_folder

BRIEF = QUICK | {"prior": QUICK["prior"] | {"epochs": 1}}


def loans(rows, seed):
    random = np.random.default_rng(seed)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=rows), unit="D")
    towns = ["north", "south", *(f"village {n}" for n in range(10))]
    return pd.DataFrame(
        {
            "income": random.normal(50_000, 10_000, rows).round(),
            "age": random.integers(20, 70, rows),
            "assets": random.lognormal(8, 2, rows).round() * (random.random(rows) < 0.6),
            "rent": np.where(random.random(rows) < 0.6, np.nan, random.normal(900, 90, rows)),
            "town": random.choice(towns, rows, p=[0.5, 0.45, *[0.005] * 10]),
            "opened": days.strftime("%Y-%m-%d"),
        }
    )


def dense(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(width, 2))


NEW = loans(3000, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("loans") / "run", loans(1500, seed=0)
    frame["repaid"] = frame.income > 50_000
    pbprior.certify(None, frame, label="repaid", config=BRIEF, run_dir=folder, progress=False)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return pbprior.load(run)


@pytest.mark.parametrize(
    ("column", "values", "rows"),
    [
        ("income", np.nan, 5),
        ("income", NEW.income * 100, 3),
        ("income", NEW.income / 100, 5),
        ("income", NEW.income.where(NEW.index % 2 == 0, NEW.income * 100), 100),
        ("income", 0, 10),
        ("income", 40_000, 1000),
        ("age", NEW.age * 12, 5),
        ("age", -999, 20),
        ("age", NEW.income, 3),
        ("assets", NEW.assets * 100, 3000),
        ("assets", NEW.assets / 100, 100),
        ("rent", np.nan, 3000),
        ("town", NEW.town.str[0], 10),
        ("town", None, 5),
        ("opened", "1970-01-02", 20),
    ],
)
def test_a_fault_is_refused_by_name_unless_it_is_allowed(model, column, values, rows):
    batch = NEW.assign(**{column: values}).head(rows)
    with pytest.raises(PBPriorError, match=f"column {column} .*--unfamiliar allow"):
        model.probabilities(batch)
    assert len(model.predict(batch, unfamiliar="allow")) == rows
    assert len(model.predict(batch.head(1))) == 1
    assert len(model.predict(pd.concat([batch.head(3), NEW.head(200)]))) == 203


def test_swapped_columns_whose_ranges_overlap_are_refused(tmp_path):
    frame = pd.DataFrame(
        np.random.default_rng(0).normal([50, 70], 10, (1500, 2)), columns=["a", "b"]
    )
    data = frame.head(1000).assign(y=frame.a > 50)
    pbprior.certify(None, data, label="y", config=BRIEF, run_dir=tmp_path, progress=False)
    with pytest.raises(PBPriorError, match="column a has the values of b"):
        pbprior.load(tmp_path).predict(frame.tail(500).set_axis(["b", "a"], axis=1))


def test_slices_and_later_dates_are_answered(model):
    batches = [rows for _, rows in NEW.groupby("town")]
    batches += [NEW[NEW.rent.isna()], NEW[NEW.assets == 0], NEW.assign(opened="2031-05-06")]
    for column in NEW:
        ordered = NEW.sort_values(column)
        batches += [end(n).sample(frac=1) for end in (ordered.head, ordered.tail) for n in (5, 60)]
    assert [len(model.predict(batch)) for batch in batches] == list(map(len, batches))


def test_the_command_line_and_unlabelled_inputs(run, cli, tmp_path):
    NEW.assign(income=NEW.income * 100).head(50).to_csv(tmp_path / "cents.csv", index=False)
    predict = "predict", "--model_dir", run, "--input=cents.csv"
    export = "export", "--run_dir", run, "--classifier=sgd", "--unlabelled=cents.csv"
    for code, _, error in (cli(*predict), cli(*export)):
        assert code == 2
        assert "column income" in error
    assert len(cli(*predict, "--unfamiliar=allow")[1].splitlines()) == 51


def test_the_profile_holds_no_rare_text_and_no_extreme_value(run):
    profile = (run / "preprocessing.json").read_text().split('"profile"')[1]
    assert "village" not in profile
    assert f"{loans(1500, seed=0).assets.max():.0f}" not in profile


@pytest.mark.parametrize("shape", [(4,), (1, 8, 8)])
def test_arrays_on_another_scale_are_refused(tmp_path, shape):
    inputs, new = torch.rand(2, 300, *shape)
    network = dense(inputs[0].numel())
    data = inputs, torch.arange(300) % 2
    pbprior.certify(network, data, config=BRIEF, run_dir=tmp_path, progress=False)
    model = pbprior.load(tmp_path, network)
    assert len(model.predict(new)) == 300
    for changed in (255 * new, new / 255, 0 * new, 2 * new - 1):
        with pytest.raises(PBPriorError, match="array inputs"):
            model.predict(changed)


def test_image_files_of_zeros_and_ones_are_refused(tmp_path):
    images, labels = sample_arrays(60)
    write_image_folder(tmp_path / "images", images, labels % 2)
    write_image_folder(tmp_path / "dark", images // 128, labels % 2)
    terms = {"config": BRIEF, "run_dir": tmp_path / "run", "progress": False}
    pbprior.certify(partial(dense, 3 * 32 * 32), tmp_path / "images", **terms)
    model = pbprior.load(tmp_path / "run", partial(dense, 3 * 32 * 32))
    assert len(model.predict(tmp_path / "images/0")) > 0
    with pytest.raises(PBPriorError, match="largest value"):
        model.predict(tmp_path / "dark")


def test_a_run_without_a_profile_refuses_empty_and_far_columns():
    folder = Path(__file__).parents[1] / "verification/format-3"
    model, frame = pbprior.load(folder / "run"), pd.read_csv(folder / "table.csv")
    assert len(model.predict(frame)) == len(frame)
    column = frame.select_dtypes(float).columns[0]
    for values in (np.nan, frame[column] * 1000):
        with pytest.raises(PBPriorError, match=f"column {column} "):
            model.predict(frame.assign(**{column: values}))


def test_a_blank_line_in_a_file_of_one_column_shifts_no_answer(tmp_path):
    frame = NEW[["income"]].assign(y=NEW.income > 50_000).head(300)
    pbprior.certify(None, frame, label="y", config=BRIEF, run_dir=tmp_path / "run", progress=False)
    (tmp_path / "new.csv").write_text("income\n40000\n\n60000\n")
    with pytest.raises(PBPriorError, match=r"Line 3 .* Write NA"):
        pbprior.load(tmp_path / "run").predict(tmp_path / "new.csv")
