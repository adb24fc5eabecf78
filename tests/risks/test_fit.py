"""Each risk from training to prediction, against losses on new data that are worked out by hand."""

import io
import json
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning import LightningModule
from torch import nn

import pbprior
from pbprior import PBPriorError, Risk
from pbprior.__main__ import main
from pbprior.base.seeds import hashed_order
from tests.bounds.test_exact import tail
from tests.risks.conftest import QUICK, houses, others
from tests.risks.test_evaluate import Unbounded, Undershoot
from tests.verification.test_trust import missed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRAIN, NEW = houses(1600), houses(4000, seed=1)
SMALL = {"class_path": "FullyConnected", "init_args": {"hidden": [32], "dropout": 0.0}}


def certify(label, folder=None, model=None, frame=TRAIN, **options):
    labels = [label] if isinstance(label, str) else label
    config = QUICK | {"network": SMALL} | options.pop("config", {})
    frame = frame.drop(columns=others(*labels))
    return pbprior.certify(
        model, frame, label=label, config=config, run_dir=folder, progress=False, **options
    )


def leading(certificate):
    return certificate.deployable.best().claims


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    TRAIN.drop(columns=others("price")).to_csv(folder / "t.csv", index=False)
    config = QUICK | {"network": SMALL, "prior": QUICK["prior"] | {"epochs": 60}}
    (folder / "c.yaml").write_text(yaml.safe_dump(config))
    args = f"fit --config table --config {folder}/c.yaml --data.source {folder}/t.csv --data.label "
    args += "price --risk.kind absolute_error --risk.limit 300 --risk.unit $ --target.coverage 0.8 "
    assert main(f"{args} --by region --run_dir {folder}/run".split()) == 0
    return folder / "run"


def test_a_regression_keeps_its_promises_in_each_subgroup_at_a_large_offset(regression):
    network = pbprior.load(regression)
    losses = np.minimum(abs(network.predict(NEW) - NEW.price), 300)
    lower, upper = network.intervals(NEW).T
    covered = (lower <= NEW.price) & (NEW.price <= upper)
    assert len(network.certificate.claims) == 8
    for claim in network.certificate.claims:
        rows = NEW.region == claim["where"]["region"] if claim["where"] else slice(None)
        if claim["rate"] == "coverage":
            assert claim["at_least"] == 0.8 < covered[rows].mean() < 0.99
        else:
            assert losses[rows].mean() < claim["at_most"] < losses[rows].mean() + 40 < 130
    widths = upper - lower
    assert widths[NEW["size"] > 4].mean() > 2 * widths[NEW["size"] < 2].mean()
    assert "counting misses above $300 as $300" in repr(network)


def test_predict_the_export_and_validate_give_what_was_counted(regression, cli, tmp_path):
    assert cli("validate", "--run_dir", regression)[0] == 0
    assert cli("export", "--run_dir", regression, "--output", "out")[0] == 0
    _, out, _ = cli("predict", "--model_dir", "out", "--input", regression.parent / "t.csv")
    table, network = pd.read_csv(io.StringIO(out)), pbprior.load("out")
    assert list(table) == ["input", "prediction", "lower", "upper"]
    data = pbprior.SplitDataModule(
        str(regression.parent / "t.csv"), label="price", risk="absolute_error"
    )
    rows = data.order.numpy()[data.prior_size(0.5) :]
    table, prices = table.iloc[rows], TRAIN.price.iloc[rows]
    tallies = network.certificate.measured.assessment.tallies
    assert ((prices < table.lower) | (prices > table.upper)).sum() == tallies["uncovered"].events
    counted = np.minimum(abs(prices - table.prediction), 300).sum() / 300
    assert counted == pytest.approx(tallies["risk"].events, rel=1e-5)
    program = torch.export.load(tmp_path / "out/model.pt2").module()
    served = program(data.bound_set(0.5).inputs(torch.arange(5)))[:, 0].tolist()
    assert served == pytest.approx(table.prediction[:5].tolist(), abs=0.01)


def test_a_change_to_any_field_of_a_risk_is_caught_or_that_field_is_listed(regression):
    file = regression / "certificate.json"
    content = file.read_bytes()
    try:
        assert (
            missed(
                file, only=("risk", "claims", "rule", "by", "subgroups", "holdout_losses", "levels")
            )
            == []
        )
    finally:
        file.write_bytes(content)


def test_the_limit_and_the_scale_ignore_the_bound_set(monkeypatch):
    def facts(frame):
        return certify(
            "price",
            frame=frame,
            risk="absolute_error",
            config={"prior": {"kind": "snapshot"}, "posterior": {"steps": 0}},
        ).risk

    frame = TRAIN[:200]
    data = pbprior.SplitDataModule.from_dataset(frame, label="price", risk="absolute_error")
    later = data.order.numpy()[data.loaded.set_aside :]
    changed = frame.assign(price=frame.price * (1 + np.isin(np.arange(200), later)))
    assert facts(frame) == facts(changed)
    # The planted fault: the rows of all of S are taken for the leading slice.
    fitted = Risk.fitted
    labels = iter([frame.price.to_numpy(), changed.price.to_numpy()])
    monkeypatch.setattr(
        Risk, "fitted", lambda risk, classes, _, scaled: fitted(risk, classes, next(labels), scaled)
    )
    assert facts(frame)["limit"] != facts(changed)["limit"]


def test_with_costs_the_answer_is_that_of_least_expected_cost(tmp_path):
    costs = np.array([[0, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, 1], [20, 20, 20, 0]])
    found = certify("grade", tmp_path / "run", risk={"kind": "cost", "costs": costs}, by="region")
    network = pbprior.load(tmp_path / "run")
    answers, chances = network.predict(NEW), network.probabilities(NEW)
    assert (answers == np.array(list("abcd"))[(chances @ costs).argmin(1)]).mean() > 0.999
    assert (answers == "d").mean() > 1.2 * (chances.argmax(1) == 3).mean()
    mean = costs[[ord(c) - 97 for c in NEW.grade], [ord(c) - 97 for c in answers]].mean()
    assert mean < leading(found)[0]["at_most"] < mean + 0.5
    assert mean < 20 * found.bound


class EndsInSoftmax(nn.Sequential):
    def __init__(self, input_shape, classes):
        super().__init__(nn.Linear(input_shape[0], classes), nn.Softmax(1))


def test_top_k_and_sets_of_a_network_that_ends_in_a_softmax(tmp_path, cli):
    options = {"risk": {"kind": "top_k", "k": 2}, "target": {"coverage": 0.9}}
    found = certify("grade", tmp_path / "run", EndsInSoftmax, **options)
    network = pbprior.load(tmp_path / "run", EndsInSoftmax)
    coverage, top = leading(found)
    outside = (network.predict(NEW) != NEW.grade.to_numpy(str)[:, None]).all(1).mean()
    assert outside - 0.005 < top["at_most"] < outside + 0.04  # New rows are a sample too.
    sets = network.sets(NEW)
    assert (
        coverage["at_least"]
        == 0.9
        < np.mean([g in s for g, s in zip(NEW.grade, sets, strict=True)])
        < 0.96
    )
    NEW[:3].to_csv("new.csv", index=False)
    predict = f"predict --model_dir run --input new.csv --network {__name__}.EndsInSoftmax"
    code, out, err = cli(*predict.split())
    assert code == 0, err
    table = pd.read_csv(io.StringIO(out))
    assert list(map(json.loads, table["set"])) == sets[:3]
    assert list(map(json.loads, table["top_k"])) == network.predict(NEW[:3]).tolist()


def test_several_labels_with_groups_on_the_command_line(cli, tmp_path):
    frame = TRAIN.drop(columns=others("big", "old")).assign(who=np.arange(1600) // 2)
    frame.to_csv("t.csv", index=False)
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(QUICK | {"network": SMALL}))
    args = "fit --config table --config c.yaml --data.source t.csv --data.group who --run_dir run"
    code, _, err = cli(*args.split(), "--data.label", "[big, old]")
    assert (code, "add --risk.kind hamming" in err) == (2, True)
    assert cli(*args.split(), "--data.label", "[big, old]", "--risk.kind", "hamming")[0] == 0
    assert cli("validate", "--run_dir", "run")[0] == 0
    network = pbprior.load("run")
    (claim,) = network.certificate.claims
    wrong = (network.predict(NEW) != np.c_[NEW.big == "yes", NEW.old]).mean()
    assert claim["at_most"] < wrong + 0.06 < 0.15
    assert claim["n"] == 360
    # These groups happen to be easy, even for the rule age > 0, and this bound is one of the few
    # that δ allows to be false. So it is checked against a recount, and not against new rows.
    misses = network.predict(TRAIN) != np.c_[TRAIN.big == "yes", TRAIN.old]
    means = misses.reshape(800, 4).mean(1)[hashed_order(0, 800)[-360:]]
    assert tail(Counter(means.tolist()), claim["at_most"]) == pytest.approx(claim["delta"])
    assert cli("predict", "--model_dir", "run", "--input", "t.csv")[1].startswith("input,big,old\n")


class Regressor(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch):
        assert (batch[1].dtype, batch[1].dim()) == (torch.float32, 2)
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def arrays(rows):
    x = torch.randn(rows, 2)
    return x, 7 + 3 * x[:, :1] + 0.1 * torch.randn(rows, 1)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Regressor, {"risk": {"kind": "outside_tolerance", "tolerance": 0.2}}),
        (
            lambda: nn.Linear(2, 1),
            {
                "risk": Undershoot(),
                "loss": nn.MSELoss(),
                "optimizer": lambda p: torch.optim.SGD(p, 0.1),
            },
        ),
    ],
)
def test_a_users_own_loss_gets_the_labels_as_they_are(model, options, tmp_path, untraced):
    found = pbprior.certify(
        model, arrays(600), config=QUICK, run_dir=tmp_path / "run", progress=False, **options
    )
    pbprior.export(tmp_path / "run", tmp_path / "out", "prior", model=model)
    network, (x, y) = pbprior.load(tmp_path / "out", model), arrays(2000)
    assert network.predict(x) == pytest.approx(network.module(x).flatten().tolist(), abs=1e-5)
    assert abs(network.predict(x) - y.flatten().numpy()).mean() < 0.1
    assert 0.04 < leading(found)[0]["at_most"] < 0.2


def test_the_example_of_a_risk_of_ones_own():
    path = Path(__file__).parents[2] / "docs/examples/my_risk.py"
    (claim,) = leading(runpy.run_path(str(path), run_name="__main__")["certificate"])
    best_unbiased = (3 + 1) * 3 / np.sqrt(2 * np.pi)  # For normal noise with a deviation of 3.
    assert 0.9 * best_unbiased < claim["at_most"] < 1.3 * best_unbiased


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(20, 3), {}, "it has 3 outputs"),
        (nn.Linear(20, 1), {"risk": Unbounded()}, "left its range"),
        (nn.Linear(20, 1), {"by": np.arange(300)}, "identifiers"),
        (nn.Linear(20, 1), {"by": "sex"}, "no such column"),
        (nn.Linear(20, 1), {"config": {"sgd": {"class_weight": "balanced"}}}, "does not apply"),
    ],
)
def test_bad_input_is_refused_before_training(model, options, message, tmp_path):
    x = torch.randn(300, 20)
    with pytest.raises(PBPriorError, match=message):
        pbprior.certify(
            model,
            (x, 100 * x[:, 0]),
            **{"risk": "absolute_error"} | options,
            run_dir=tmp_path / "run",
        )
    assert not (tmp_path / "run").exists()


def test_twenty_whole_numbers_train_as_classes_with_a_remark():
    labels = np.arange(400) % 20
    data = pbprior.SplitDataModule.from_dataset((np.zeros((400, 1)), labels))
    assert "give --risk.kind absolute_error" in data.loaded.warnings[0]
