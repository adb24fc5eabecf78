import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import pbprior
from pbprior import PBPriorError
from tests.api.conftest import QUICK
from tests.api.test_checks import centre
from tests.exports.conftest import untraced  # noqa: F401
from tests.support import slow_except
from tests.zoo import NETWORKS

KINDS = [
    "cnn",
    "lstm",
    "tied embedding",
    "attention with a float mask",
    "keyword inputs",
    "one logit",
]


def run(certify, name, folder):
    case = NETWORKS[name]
    data = case.inputs(120), torch.arange(120) % 2
    certify(case.network(), data, run_dir=folder / "run")
    return case, pbprior.SplitDataModule.from_dataset(data).bound_set(0.5).batch(torch.arange(60))


def scores_of(network, inputs):
    """As a user would call it. A single logit stands for the second of two classes."""
    scores = network(**inputs)["logits"] if isinstance(inputs, dict) else network(inputs)
    scores = scores.reshape(len(scores), -1)
    return scores if scores.size(1) > 1 else torch.cat([0 * scores, scores], dim=1)


@pytest.mark.parametrize("name", slow_except(KINDS, KINDS[0]))
@pytest.mark.usefixtures("unfused")
def test_a_drawn_network_loads_into_its_class_and_runs_as_a_program(certify, tmp_path, name):
    case, (x, y) = run(certify, name, tmp_path)
    certificate = pbprior.export(tmp_path / "run", tmp_path / "out", "drawn", model=case.network())
    network = case.network().eval()
    network.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    program = torch.export.load(tmp_path / "out/model.pt2").module()
    for scores in (scores_of(network, x), program(x)):
        assert (scores.argmax(1) != y).sum() == certificate.measured.errors


def test_a_network_that_cannot_be_traced_still_gets_its_weights(certify, tmp_path):
    case, _ = run(certify, "branches on its data", tmp_path)
    with pytest.raises(PBPriorError, match="pass the class or an instance"):
        pbprior.export(tmp_path / "run", tmp_path / "out")
    with pytest.warns(UserWarning, match="cannot trace"):
        pbprior.export(tmp_path / "run", tmp_path / "out", model=case.network())
    assert (tmp_path / "out/model.safetensors").exists()
    assert not (tmp_path / "out/model.pt2").exists()


@pytest.mark.usefixtures("untraced")
def test_your_own_network_must_treat_each_input_alone(certify, tmp_path):
    case, _ = run(certify, "no bias", tmp_path)
    options = {"model": case.network(), "unlabelled": case.inputs(50), "progress": False}
    mine = nn.Linear(5, 2).requires_grad_(False)
    with pytest.raises(PBPriorError, match="rest of its batch"):
        pbprior.export(tmp_path / "run", tmp_path / "out", nn.Sequential(centre(), mine), **options)
    certificate = pbprior.export(tmp_path / "run", tmp_path / "out", mine, **options)
    assert "your network is wrong on at most" in str(certificate)
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["weight"], mine.weight)


def sgd_exporter(certify, folder, model, inputs):
    """Trains on `inputs`, and returns a function that exports w_T through unlabelled inputs."""
    data, config = (inputs, torch.arange(len(inputs)) % 2), QUICK | {"data": {"independent": True}}
    certify(model, data, config=config, run_dir=folder / "run")
    return lambda name, new: pbprior.export(
        folder / "run", folder / name, "sgd", model=model, unlabelled=new, progress=False
    )


@pytest.mark.usefixtures("untraced")
def test_where_inputs_repeat_by_nature_a_new_sample_is_not_taken_for_a_copy(certify, tmp_path):
    seen, new = torch.randint(400, (2, 1000, 1))
    model = nn.Sequential(nn.Embedding(400, 2), nn.Flatten())
    export = sgd_exporter(certify, tmp_path, model, seen)
    assert export("new", new).unlabelled["also_in_training_data"] > 850
    with pytest.raises(PBPriorError, match="a copy"):
        export("seen", seen)


@pytest.mark.usefixtures("untraced")
def test_a_copy_that_lost_its_last_digits_is_still_a_copy(certify, tmp_path):
    seen, new = torch.randn(2, 500, 20)
    export = sgd_exporter(certify, tmp_path, nn.Linear(20, 2), seen)
    export("new", new)
    with pytest.raises(PBPriorError, match="a copy"):
        export("rounded", seen.round(decimals=3))


class Hides(nn.Linear):
    def __init__(self, width, seed=0):
        super().__init__(width, 2)
        mixing = torch.randn(5, 5, generator=torch.Generator().manual_seed(seed))
        self.register_buffer("mixing", mixing, persistent=False)

    def forward(self, x):
        return super().forward(x @ self.mixing)


@pytest.mark.usefixtures("untraced")
def test_a_network_that_differs_outside_its_state_dict_is_refused(certify, tmp_path):
    network, data = Hides(5), TensorDataset(torch.randn(120, 5), torch.arange(120) % 2)
    certify(lambda: Hides(5), data, run_dir=tmp_path / "run")
    new = TensorDataset(torch.randn(50, 5), torch.zeros(50))
    for options in ({}, {"classifier": "sgd", "unlabelled": new}):
        with pytest.raises(PBPriorError, match="does not compute what the certified network did"):
            pbprior.export(tmp_path / "run", tmp_path / "out", model=Hides(5, 1), **options)
    pbprior.export(tmp_path / "run", tmp_path / "out", "sgd", model=network, unlabelled=new)
