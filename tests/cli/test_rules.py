"""The threshold that is printed, stored and applied is the one that was certified."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import pbprior
from pbprior.data.examples import Tensors
from pbprior.networks.forward import scored_answers
from pbprior.networks.preparation import prepared
from pbprior.posterior.margins import margin_of
from tests.verification.test_verify import read

CONFIG = {
    "prior": {"epochs": 3, "min_steps": 0},
    "posterior": {"steps": 0},
    "trainer": {"max_epochs": 1},
    "monte_carlo": {"max_trials": 100},
    "target": {"positive": 1, "recall": 0.8},
}
SPEC = {"shape": [4], "dtype": "float32"}


def draw(rows, seed=0):
    random = np.random.default_rng(seed)
    y = 1 * (random.random(rows) < 0.3)
    return (random.normal(size=(rows, 4)) + y[:, None]).astype("f"), y


def examples(x):
    return Tensors(torch.as_tensor(x), torch.zeros(len(x), dtype=torch.long))


@pytest.mark.parametrize(
    ("outputs", "ending"), [(3, nn.Softmax(1)), (3, nn.LogSoftmax(1)), (1, nn.Sigmoid())]
)
@pytest.mark.parametrize("positive", [0, 1, None])
def test_the_score_is_the_log_odds_whatever_the_last_layer(outputs, ending, positive):
    layer, x = nn.Linear(4, outputs), torch.randn(50, 4)
    z = layer(x).detach().double()
    chances = (z if outputs > 1 else torch.cat([0 * z, z], 1)).softmax(1)
    p = chances.amax(1) if positive is None else chances[:, positive]
    network = prepared(nn.Sequential(layer, ending), SPEC)
    assert scored_answers(network, examples(x), positive)[1] == pytest.approx(p.logit(), abs=1e-5)


@pytest.mark.parametrize(("outputs", "ending"), [(2, nn.Softmax(1)), (1, nn.Sigmoid())])
def test_saturated_probabilities_leave_the_margin_small(outputs, ending):
    network = prepared(nn.Sequential(nn.Linear(4, outputs), ending), SPEC)
    rows = examples(100 * torch.randn(200, 4))
    assert margin_of(network, 1, rows, rows) < 0.05


def test_the_margin_covers_every_batch_size_where_the_activations_are_large():
    network = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    x = torch.tensor([[94110.0, *flags] for flags in itertools.product((0, 1), repeat=3)])
    with torch.no_grad():
        network[2].bias -= network(x)[0]
    rows, none = examples(x.repeat(30, 1)), examples(x[:0])
    margin = margin_of(network, 1, rows, none)
    served = [scored_answers(network, rows, 1, batch_size=n)[1] for n in (1, 2, 33, 500)]
    exact = network.double()(x.double()).diff().detach().numpy()[:, 0]
    assert 1e-4 < abs(np.array(served)[:, :8] - exact).max() < margin / 2 < 0.5
    # With no S_k to measure on, such a network gets no claim that rounding could break.
    assert margin_of(network.float(), 1, none, rows) > 1e30
    assert margin_of(network, 1, none, examples(torch.randn(50, 4))) == 0.01


def test_a_softmax_rule_is_applied_as_printed_and_an_older_one_as_it_was_made(tmp_path):
    def net():
        return nn.Sequential(nn.Linear(4, 2), nn.Softmax(1))

    pbprior.certify(net, draw(1500), config=CONFIG, run_dir=tmp_path / "new", progress=False)
    model, x = pbprior.load(tmp_path / "new", net), draw(2000, 1)[0]
    rule, p = model.certificate.rule, model.probabilities(x).astype(float)
    assert f"log-odds of that class are at least {rule.threshold!r}." in str(model.certificate)
    assert (model.predict(x) == (np.log(p[:, 1] / p[:, 0]) >= rule.threshold)).all()

    record = read(old := shutil.copytree(tmp_path / "new", tmp_path / "old")) | {"format": 2}
    stored = record["deployable"]["candidates"][0]["assessment"]["rule"]
    del record["doubts"], record["tuning"], stored["score"], stored["margin"], stored["ordered"]
    (old / "certificate.json").write_text(json.dumps(record))
    model = pbprior.load(old, net)
    assert (model.predict(x) == (p[:, 1] - p[:, 0] >= rule.threshold)).all()
    assert "log-odds" not in model.certificate.details()


def test_given_scores_that_differ_in_their_last_digit_are_not_merged():
    labels = np.repeat([0, 1], 200)
    scores = np.where(labels, 1.0, np.nextafter(1, 0))
    found = pbprior.evaluate(labels, scores=scores, target=CONFIG["target"])
    assert (found.rule.threshold, found.assessment.errors) == (1.0, 0)


def test_reversed_scores_get_a_warning():
    x, y = draw(1000)
    assert pbprior.evaluate(y, scores=x[:, 0], target=CONFIG["target"]).warnings == ()
    with pytest.warns(UserWarning, match="may be reversed"):
        found = pbprior.evaluate(y, scores=-x[:, 0], target=CONFIG["target"])
    assert (len(found.warnings), found.doubts) == (1, ())
