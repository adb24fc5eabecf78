"""`RiskBound`, against SciPy's exact bound."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from matplotlib import pyplot
from scipy.stats import beta
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import MetricCollection, MetricTracker
from torchmetrics.classification import MulticlassAccuracy

import pbprior
from pbprior import PBPriorError
from pbprior.metrics import RiskBound

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LABELS = torch.randint(2, (500,), generator=torch.Generator().manual_seed(0))
ANSWERS = torch.where(torch.arange(500) < 50, 1 - LABELS, LABELS)
SCORES = torch.eye(2)[ANSWERS] + torch.linspace(0, 0.5, 500)[:, None]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def exact(delta=0.05, errors=50, n=500):
    return pytest.approx(beta.isf(delta, errors + 1, n - errors), rel=1e-8)


def look(metric, preds=ANSWERS, labels=LABELS):
    metric.reset()
    metric.update(preds, labels)
    return metric.compute().item()


@pytest.mark.parametrize("form", ["classes", "scores", "logit", "probability"])
def test_risk_bound_is_scipys_exact_bound(form):
    logit, labels = 3 * torch.randn(500), torch.randint(2, (500,))
    logit = torch.where(torch.arange(500) < 20, -1, 1) * logit.abs() * (2 * labels - 1)
    given = {"classes": (logit > 0).long(), "scores": torch.stack([-logit, logit], 1)}
    given |= {"logit": logit[:, None], "probability": logit.sigmoid()}
    metric = RiskBound(delta=0.1, looks=4)
    for batch in zip(given[form].split(3), labels.split(3), strict=True):
        metric(*batch)
    assert metric.compute().item() == pytest.approx(beta.isf(0.025, 21, 480), rel=1e-9)


def test_risk_bound_does_not_count_a_samplers_padding(monkeypatch):
    """Eight ranks pad 41 examples with the first seven, which are right. Five others are wrong."""
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    metric = RiskBound(sync_on_compute=False)
    for rank in range(8):
        rows = torch.tensor(list(DistributedSampler(range(41), 8, rank, shuffle=False)))
        metric.update((rows >= 36).long(), torch.zeros_like(rows))
    assert metric.compute().item() == pytest.approx(beta.isf(0.05, 6, 36))


def test_risk_bound_counts_nan_as_wrong_and_refuses_pixels_as_trials():
    assert RiskBound()(torch.full((9, 2), torch.nan), torch.zeros(9)) == 1
    with pytest.raises(PBPriorError, match="not trials"):
        RiskBound().update(torch.zeros(9, 4), torch.zeros(9, 4))


@pytest.mark.parametrize("cached", [True, False])
def test_one_look_gets_all_of_delta_and_a_second_is_refused(cached):
    metric = RiskBound(compute_with_cache=cached)
    assert metric.compute() == 1
    assert look(metric) == metric.compute().item() == exact()
    for _ in range(2):
        with pytest.raises(PBPriorError, match="looks=N"):
            look(metric)


def test_looks_beyond_the_declared_ones_are_paid_from_a_reserve():
    metric = RiskBound(looks=2)
    with pytest.warns(UserWarning, match="Raise looks"):
        found = [look(metric) for _ in range(4)]
    assert found == [exact(0.025), exact(0.025), exact(5e-11 / 2), exact(5e-11 / 6)]


def test_batches_share_a_delta_of_their_own():
    metric = RiskBound()
    found = [
        metric(*batch).item() for batch in zip(ANSWERS.split(200), LABELS.split(200), strict=True)
    ]
    assert found == [exact(n=200), 1, 1]
    assert metric.compute().item() == exact()


def through_state(metric):
    assert not metric.state_dict()
    (fresh := RiskBound()).load_state_dict(metric.state_dict())
    fresh.load_state_dict(RiskBound().state_dict())
    return fresh


@pytest.mark.parametrize(
    "copied", [RiskBound.clone, lambda m: pickle.loads(pickle.dumps(m)), through_state]
)
def test_a_copy_remembers_the_looks(copied):
    metric = RiskBound()
    assert look(copied(metric)) == look(metric) == exact()
    with pytest.raises(PBPriorError, match="looks=N"):
        look(copied(metric))


def test_a_trackers_epochs_share_the_looks():
    tracker, found = MetricTracker(MetricCollection([RiskBound(looks=2)]), maximize=False), []
    for _ in range(3):
        tracker.increment()
        tracker.update(ANSWERS, LABELS)
        found.append(tracker.compute()["RiskBound"].item())
    assert found == [exact(0.025), exact(0.025), exact(5e-11 / 2)]
    assert tracker.best_metric()["RiskBound"] == exact(0.025)


def test_predictions_that_were_trained_on_are_refused():
    metric, scores = RiskBound(looks=2), SCORES.clone().requires_grad_()
    assert look(metric, scores) == exact(0.025)
    nn.functional.cross_entropy(scores, LABELS).backward()
    with pytest.raises(PBPriorError, match="trained on"):
        look(metric, scores)


def test_examples_that_follow_a_look_need_a_reset():
    look(metric := RiskBound(looks=5))
    metric.update(ANSWERS.flip(0), LABELS.flip(0))
    with pytest.raises(PBPriorError, match="reset"):
        metric.compute()


@pytest.mark.parametrize(
    "passes",
    [
        [(ANSWERS, LABELS), (LABELS, LABELS)],
        [(SCORES, LABELS), (SCORES.flip(0), LABELS.flip(0)), (SCORES.roll(9, 0), LABELS.roll(9))],
        [(LABELS, LABELS.sort().values)] * 3,
    ],
    ids=["another model", "another order", "sorted labels"],
)
def test_a_set_that_is_fed_again_before_a_look_is_refused(passes):
    metric = RiskBound()
    for preds, labels in passes:
        for batch in zip(preds.split(7), labels.split(7), strict=True):
            metric.update(*batch)
    with pytest.raises(PBPriorError, match="more than once"):
        metric.compute()


@pytest.mark.parametrize("labels", [torch.arange(500) % 100, torch.arange(500) // 5, 0 * LABELS])
def test_classes_in_a_regular_order_are_no_repeats(labels):
    assert look(RiskBound(), labels, labels) == exact(errors=0)


class Validated(LightningModule):
    def __init__(self, looks):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(1)), []
        self.metrics = MetricCollection([RiskBound(looks=looks), MulticlassAccuracy(2)])

    def training_step(self, batch):
        assert self.metrics["RiskBound"](*batch) == 1  # And these examples are not counted.
        return self.weight.sum()

    def validation_step(self, batch):
        self.metrics(*batch)
        self.log_dict(self.metrics)

    def on_validation_end(self):
        self.seen.append(self.trainer.callback_metrics["RiskBound"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_lightning_takes_a_look_for_each_validation_also_across_a_resume(tmp_path):
    loader = DataLoader(TensorDataset(SCORES, LABELS), 100)
    trainer = partial(Trainer, accelerator="cpu", default_root_dir=tmp_path, **QUIET)
    first, model, resumed = trainer(max_epochs=2), Validated(4), Validated(4)
    first.validate(model, loader, verbose=False)
    first.fit(model, loader, loader)
    stored = first.checkpoint_callback.best_model_path
    trainer(max_epochs=4).fit(resumed, loader, loader, ckpt_path=stored)
    paid = exact(0.05 / 4)
    assert model.seen + resumed.seen == [paid, 1, paid, paid, 1, paid, exact(5e-11 / 2)]
    assert "independent" in repr(model.metrics["RiskBound"])


class Outside(pbprior.Risk):
    labels, binary = "number", True

    def __init__(self, tolerance):
        self.tolerance = tolerance

    def loss(self, predictions, labels):
        return np.abs(predictions - labels) > self.tolerance


@pytest.mark.parametrize("risk", [Outside, lambda t: {"kind": "outside_tolerance", "tolerance": t}])
def test_each_metric_of_a_collection_gives_what_it_gives_alone(risk):
    terms = {"a": (0.05, 1, risk(3)), "b": (0.05, 1, risk(1)), "c": (0.01, 2, risk(1))}
    metrics = MetricCollection({name: RiskBound(*given) for name, given in terms.items()})
    for miss, n in ((0.0, 450), (2.0, 50)):
        metrics.update(torch.full((n,), miss), torch.zeros(n))
    found = {name: bound.item() for name, bound in metrics.compute().items()}
    assert found == {"a": exact(errors=0), "b": exact(), "c": exact(0.005)}
    for group, is_refused in ((["b", "c"], False), (["a", "b"], True)):
        metrics = MetricCollection({n: RiskBound(*terms[n]) for n in group}, compute_groups=[group])
        metrics.update(torch.where(torch.arange(500) < 50, 2.0, 0.0), torch.zeros(500))
        with pytest.raises(PBPriorError, match="another risk") if is_refused else nullcontext():
            assert metrics.compute()[group[1]].item() == exact(0.005)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double])
def test_no_dtype_rounds_the_counts_or_the_bound(dtype):
    metric, labels = RiskBound().set_dtype(dtype), torch.arange(70_001) % 2
    scores = torch.eye(2)[torch.where(torch.arange(70_001) < 2051, 1 - labels, labels)]
    with torch.inference_mode():
        metric.reset()
    with torch.autocast("cpu"):
        metric.update(scores.to(dtype), labels.to(dtype))
        metric.compute()
    assert metric.to(dtype).set_dtype(dtype).compute().item() == exact(errors=2051, n=70_001)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16])
def test_classes_and_rows_may_have_any_dtype(dtype):
    for preds in (ANSWERS, torch.eye(2)[ANSWERS]):
        assert look(RiskBound(), preds.to(dtype), LABELS.to(dtype)) == exact()


def test_plot_shows_the_bound_without_another_look():
    look(metric := RiskBound())
    figure, axes = copy.deepcopy(metric).plot()
    assert np.ravel(axes.lines[0].get_ydata())[0] == exact()
    pyplot.close(figure)


@pytest.mark.parametrize("preds", [ANSWERS, SCORES, ANSWERS - 0.5])
def test_padding_is_left_out(preds):
    metric = RiskBound()
    metric.update(preds, LABELS.masked_fill(torch.arange(500) >= 300, -100))
    metric.update(preds, torch.full((500,), -100))
    assert metric.compute().item() == exact(n=300)


@pytest.mark.parametrize(
    ("risk", "preds", "labels"),
    [
        (None, SCORES, 0.1 + 0.8 * LABELS),
        (None, SCORES, 255 * LABELS),
        (None, ANSWERS, -LABELS),
        ({"kind": "top_k", "k": 1}, SCORES, 2 * LABELS),
        ({"kind": "cost", "costs": [[0, 1], [5, 0]]}, ANSWERS, -LABELS),
        ("hamming", torch.eye(2).long()[ANSWERS], torch.full((500, 2), -100)),
    ],
)
def test_a_label_that_is_no_class_is_refused(risk, preds, labels):
    with pytest.raises(PBPriorError, match="not a class"):
        RiskBound(risk=risk).update(preds, labels)


@pytest.mark.parametrize(("low", "high"), [(0.1, 0.3), (0.2, 90)])
def test_single_scores_that_could_be_either_need_a_threshold(low, high):
    scores = torch.where(ANSWERS == 1, high, low)
    with pytest.raises(PBPriorError, match="threshold=0"):
        look(RiskBound(), scores)
    assert look(RiskBound(threshold=(low + high) / 2), scores) == exact()
