"""Without pretrained=True, nothing that a model has learned reaches a prior."""

import copy
import math

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, prune

from pbprior import PBPriorError, SplitDataModule
from pbprior.networks import OrientedCNN, Tabular
from tests.api.conftest import QUICK
from tests.support import same_tensors, slow_except, write_image_folder

pytestmark = pytest.mark.filterwarnings("ignore")
AT_START = QUICK | {"ks": [0], "prior": {"kind": "snapshot"}, "posterior": {"steps": 0}}


def flips(*shape, rows=100):
    return torch.randn(rows, *shape), torch.randint(2, (rows,))


def trained(network, inputs, labels, steps=30):
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    return network


@pytest.fixture
def start(certify, tmp_path):
    """The weights that a run starts from, which are its prior at k = 0."""

    def weights(model, data, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        certify(model, data, config=AT_START, run_dir=folder, **options)
        stored = load_file(next(folder.glob("k*/prior.safetensors")))
        return {name.removeprefix("network."): values for name, values in stored.items()}

    return weights


def two_layers():
    return nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 2))


def test_a_trained_trunk_under_a_new_head_gets_a_true_bound(certify):
    data = flips(200, rows=200)
    model = trained(two_layers(), *data)
    model[2] = nn.Linear(64, 2)
    before, config = (
        copy.deepcopy(model.state_dict()),
        QUICK | {"prior": {"epochs": 20, "min_steps": 0}},
    )
    for given in (model, lambda: model):
        found = certify(given, data, config=config)
        assert found.best.holdout_errors > 0.35 * found.best.n
        assert "drawn anew" in found.details()
    assert same_tensors(model.state_dict(), before)
    declared = certify(model, data, config=config, pretrained=True)
    assert declared.best.holdout_errors < 0.2 * declared.best.n
    assert "pretrained weights" in declared.details() and "drawn anew" not in declared.details()


class Everything(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.mixing = nn.Parameter(torch.randn(width, width))
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 8, batch_first=True)
        self.norm, self.first = nn.BatchNorm1d(width), nn.Linear(width, width)
        self.tied = nn.Linear(width, width)
        self.tied.weight = self.first.weight
        self.head = parametrizations.spectral_norm(nn.Linear(width, 2))
        angles = torch.arange(500.0)[:, None] * torch.exp(-torch.arange(width // 2) * math.log(9))
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
        self.register_buffer("order", torch.tensor([1, 0, 3, 2]))
        self.history = np.random.rand(20)
        self.register_buffer("class_weights", torch.linspace(1, 2, 9).sqrt())
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None])

    def forward(self, x):
        x = self.rnn((x[..., self.order] - self.mean) @ self.mixing)[0]
        x = torch.cat([x, self.token.expand(len(x), -1, -1)], 1) + self.positions[:4]
        x = self.norm(self.encoder(x, self.mask)[:, -1])
        return self.head(self.tied(self.first(x))) / self.temperature


MODELS = {
    "everything": (lambda: Everything(4), (3, 4)),
    "tabular": (lambda: Tabular((4,), 2, [8]), (4,)),
    "fixed filters": (lambda: OrientedCNN((1, 6, 6), 2, 2, cell=3), (1, 6, 6)),
    "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(4, 2)), (4,)),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 2)), (4,)),
    "lazy": (lambda: nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2)), (4,)),
    "timm": (lambda: timm.create_model("test_vit", img_size=16, num_classes=2), (3, 16, 16)),
}


@pytest.mark.parametrize("name", slow_except(MODELS, "everything"))
def test_the_start_does_not_depend_on_what_an_instance_has_learned(start, name):
    build, shape = MODELS[name]
    data = flips(*shape, rows=40)
    one, other = (trained(build(), *flips(*shape), steps=3) for _ in range(2))
    assert same_tensors(first := start(one, data), start(other, data))
    assert not same_tensors(first, start(one, data, seed=1))


def test_constants_stay_as_they_are(start):
    model = Everything(4)
    found = start(model, flips(3, 4, rows=40))
    kept = ("token", "temperature", "positions", "mask", "mean", "class_weights")
    assert all(torch.equal(found[name], model.state_dict()[name]) for name in kept)


def test_a_function_keeps_what_it_initialises_and_loses_what_it_loads(start, tmp_path):
    data = flips(200)
    torch.save(trunk := trained(two_layers(), *data)[0].state_dict(), tmp_path / "trunk.pt")

    def loads():
        torch.manual_seed(5)
        model = two_layers()
        model[0].load_state_dict(torch.load(tmp_path / "trunk.pt"))
        model[2].weight.data = torch.tensor(np.random.uniform(5, 6, (2, 64))).float()
        nn.init.uniform_(model[2].bias, 7, 8)
        return model

    with pytest.warns(UserWarning, match=r"loads or copies 3 tensors, first 0\.weight"):
        found = start(loads, data)
    assert found["0.weight"].abs().max() <= 200**-0.5 < trunk["weight"].abs().max()
    assert found["2.weight"].min() >= 5 and found["2.bias"].min() >= 7
    arrays = [part.numpy() for part in data]
    found = start(lambda: trained(two_layers(), *map(torch.tensor, arrays)), data)
    assert found["0.weight"].abs().max() <= 200**-0.5


def test_a_fit_that_comes_through_numpy_is_lost_and_a_draw_is_not(certify, start):
    data = flips(200, rows=200)
    fit = {name: x.numpy() for name, x in trained(two_layers(), *data).state_dict().items()}

    def perturbs():
        model = two_layers()
        model.load_state_dict(
            {n: torch.tensor(fit[n]) + x / 99 for n, x in model.named_parameters()}
        )
        return model

    def writes():
        model = two_layers()
        for name, values in model.state_dict().items():
            values.numpy()[:] = fit[name]
        return model

    def draws():
        model = nn.Linear(200, 2)
        model.weight.data = torch.tensor(np.linalg.qr(np.random.randn(200, 2))[0].T).float()
        model.bias.data = torch.tensor([0.5, -2.0])
        return model

    for build in (perturbs, writes):
        assert certify(build, data, config=AT_START).best.holdout_errors > 70
    found = start(draws, data)
    assert torch.allclose(found["weight"] @ found["weight"].T, torch.eye(2), atol=1e-5)
    assert found["bias"].tolist() == [0.5, -2]


def test_a_prediction_takes_only_constants_from_outside_the_model(certify):
    def after(step):
        def forward(self, x):
            return nn.Linear.forward(self, step(x))

        return type("After", (nn.Linear,), {"forward": forward})(2, 2)

    data, matrix = flips(200), torch.randn(200, 2)
    array, mask, means = matrix.numpy(), matrix > 0, torch.tensor([0.48145466, 0.4578275])
    for step in (
        lambda x: x @ matrix,
        lambda x: x @ torch.tensor(array.tolist()),
        lambda x: x @ torch.tensor((9 * array).astype(int)).float(),
        lambda x: torch.from_numpy(x.numpy() @ array > 0).float(),
    ):
        with pytest.raises(PBPriorError, match=r"a global, a list or NumPy.*pretrained=True"):
            certify(after(step), data)
    found = certify(after(lambda x: x @ mask.float() - means + x[:, [3, 50]]), data)
    assert "the columns that it selects" in found.details()


def test_a_function_is_seeded_and_must_return_a_module(certify):
    data = flips(200)
    first, second, other = (certify(two_layers, data, seed=seed) for seed in (0, 0, 1))
    assert first.rows == second.rows != other.rows
    assert "drawn anew" not in first.details()
    with pytest.raises(PBPriorError, match="a function that returns one"):
        certify(lambda: 3, data)


class Projects(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.head = nn.Linear(2, 2)
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return self.head(x @ self.matrix)


class RandomFeatures(Projects):
    def __init__(self):
        super().__init__(torch.randn(200, 2))


def test_what_cannot_be_drawn_anew_is_refused(certify, start):
    inputs, labels = data = flips(200)
    means = torch.stack([inputs[labels == c].mean(0) for c in (0, 1)], 1)
    frozen, pruned = two_layers(), two_layers()
    frozen[0].requires_grad_(False)
    prune.l1_unstructured(pruned[0], "weight", 0.5)
    for model, cause in (
        (Projects(means), "matrix may have been learned"),
        (lambda: Projects(means), "matrix may have been learned"),
        (lambda: Projects(torch.tensor(means.tolist())), "matrix may have been learned"),
        (pruned, "weight_mask may have been learned"),
        (frozen, "its weight is frozen"),
    ):
        with pytest.raises(PBPriorError, match=f"{cause}.*pretrained=True, which keeps ALL"):
            certify(model, data)
    assert certify(lambda: Projects(torch.randn(200, 2)), data).best.n == 50
    model = RandomFeatures()
    model.matrix.copy_(means)
    assert start(model, data)["matrix"].std() > 3 * means.std()


def test_lazy_layers_are_drawn_too(certify):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2))
    assert "drawn anew" in certify(model, flips(3)).details()


@pytest.mark.slow
def test_declaring_a_backbone_does_not_keep_the_head(start, backbone, tmp_path_factory):
    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), dtype=np.uint8)
    photos = write_image_folder(tmp_path_factory.mktemp("photos"), images, np.arange(60) % 2)
    data = SplitDataModule(str(photos), backbone=backbone, image_size=32)
    head = nn.Linear(*data.input_shape, 2)
    nn.init.uniform_(head.bias, 7, 8)
    assert start(head, data, pretrained=True)["bias"].max() < 1


def test_half_precision_is_refused(certify):
    with pytest.raises(PBPriorError, match=r"Call \.float\(\)"):
        certify(two_layers().bfloat16(), flips(200))
