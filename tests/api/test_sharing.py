"""However a network shares its weights, it is refused or its export makes the counted errors."""

import copy
import functools
import tempfile
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import pbprior
from pbprior import PBPriorError, SplitDataModule
from pbprior.callbacks import SnapshotCallback
from tests.api.conftest import QUICK
from tests.support import same_tensors
from tests.zoo import Attention

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Wide noise, so that weights which a draw misses change the counts.
NOISY = QUICK | {
    "prior": QUICK["prior"] | {"variances": [0.3]},
    "posterior": {"steps": 2, "initial_variance": 0.3},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.prepare()

    def prepare(self):
        pass

    def forward(self, x):
        return self.step(x).tanh()

    def step(self, x):
        return self.layer(x)


class Tie(Block):
    def prepare(self):
        self.again = nn.Linear(4, 4)
        self.again.weight = self.layer.weight

    def step(self, x):
        return self.again(self.layer(x).tanh())


class Loop(Block):
    def step(self, x):
        for _ in range(3):
            x = x + self.layer(x)
        return x


class Vmap(Block):
    def step(self, x):
        tokens = torch.stack([x, x.flip(1)], 1)
        return torch.vmap(self.layer, 1, 1, randomness="different")(tokens).mean(1)


class BoundMethod(Block):
    def prepare(self):
        self.step = self.layer.forward


class PartialOfAMethod(Block):
    def prepare(self):
        self.step = functools.partial(Block.step, self)


class MethodHook(Block):
    def prepare(self):
        self.gain = nn.Parameter(torch.randn(4))
        self.layer.register_forward_hook(self.scale)

    def scale(self, module, args, output):
        return output * self.gain


class ModuleInAList(Block):
    def prepare(self):
        self.steps = [self.layer]

    def step(self, x):
        return self.steps[0](x)


class HarmlessClosure(Block):
    def prepare(self):
        self.width, self.shrink = 2.0, lambda x: x / self.width

    def step(self, x):
        return self.shrink(self.layer(x))


class Constant(Block):
    def prepare(self):
        self.offset = torch.linspace(0, 1, 4)

    def step(self, x):
        return self.layer(x - self.offset)


class ReadsNoValues(Block):
    def prepare(self):
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.cast = lambda x: x.type_as(self.layer.weight)
        self.graph = torch.eye(4).to_sparse()
        self.register_buffer("steps", torch.arange(4.0).expand(2, 4), persistent=False)
        self.register_buffer("phase", torch.ones(1, dtype=torch.complex128), persistent=False)

    def step(self, x):
        self.rnn.flatten_parameters()
        return self.layer(self.rnn(self.cast(x)[:, None])[0][:, 0] + self.steps[0])


class Closure(Block):
    def prepare(self):
        self.step = lambda x: self.layer(x)


class ClosureHook(Block):
    def prepare(self):
        self.gain = nn.Parameter(torch.randn(4))
        self.layer.register_forward_hook(lambda module, args, output: output * self.gain)


class ClosureOverBuffers(Block):
    def prepare(self):
        self.register_buffer("centre", torch.zeros(4))
        self.centred = lambda x: x - self.centre

    def step(self, x):
        return self.layer(self.centred(x))


class ClosureOverANumber(Block):
    def prepare(self):
        self.largest, self.scaled = 1.0, lambda x: x / self.largest
        self.remember = lambda x: setattr(self, "largest", float(x.detach().abs().max()) + 1)

    def step(self, x):
        if self.training:
            self.remember(x)
        return self.layer(self.scaled(x))


class PartialOfAWeight(Block):
    def prepare(self):
        self.step = functools.partial(functional.linear, weight=self.layer.weight)


class WeightInADict(Block):
    def prepare(self):
        self.parts = {"bias": self.layer.bias}

    def step(self, x):
        return x @ self.layer.weight + self.parts["bias"]


class View(Block):
    def prepare(self):
        self.transposed = self.layer.weight.detach().T

    def step(self, x):
        return self.layer(x) @ self.transposed


class NumPyView(Block):
    def prepare(self):
        self.values = self.layer.bias.detach().numpy()

    def step(self, x):
        return self.layer(x) * torch.from_numpy(self.values)


class Cache(Block):
    def prepare(self):
        self.kept = None

    def step(self, x):
        if self.kept is None:
            self.kept = 3 * self.layer.bias.detach()
        return self.layer(x) + self.kept


class Unregistered(Block):
    def prepare(self):
        self.extra = [nn.Linear(4, 4).requires_grad_(False)]

    def step(self, x):
        return self.extra[0](self.layer(x))


class RandomTensor(Block):
    def prepare(self):
        self.projection = torch.randn(4, 4)

    def step(self, x):
        return self.layer(x @ self.projection)


class RandomNumber(Block):
    def prepare(self):
        self.shift = float(np.random.default_rng().normal())

    def step(self, x):
        return self.layer(x + self.shift)


class MergesInEval(Block):
    def prepare(self):
        self.extra, self.merged = nn.Parameter(torch.randn(4)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.layer.bias.data += -self.extra.data if mode else self.extra.data
            self.merged = not mode
        return super().train(mode)

    def step(self, x):
        return self.layer(x) + (0 if self.merged else self.extra)


SOUND = [Block, Tie, Loop, Vmap, BoundMethod, PartialOfAMethod, MethodHook, ModuleInAList]
SOUND += [HarmlessClosure, Constant]
UNSOUND = {
    Closure: "attribute step, a copy of the network still reaches the original",
    ClosureHook: "a hook, a copy of the network still reaches the original",
    ClosureOverBuffers: "attribute centred, a copy of the network still reaches",
    ClosureOverANumber: "attribute scaled, training one copy of the network changes another",
    PartialOfAWeight: "attribute step keeps a second reference",
    WeightInADict: "attribute parts keeps a second reference",
    View: "attribute transposed keeps a second reference",
    NumPyView: "attribute values keeps a second reference",
    Cache: "attribute kept keeps a second reference",
    Unregistered: "attribute extra holds weights .* nn.ModuleList",
    RandomTensor: "attribute projection differs .* register_buffer",
    RandomNumber: "attribute shift differs .* register_buffer",
    MergesInEval: r"eval\(\) changes its weights",
}


def stack(blocks):
    return nn.Sequential(*(block() for block in blocks), nn.Linear(4, 2))


def noise():
    return torch.randn(120, 4), torch.arange(120) % 2


def untraceable(*_, **__):
    raise NotImplementedError


@torch.no_grad()
def errors(network, weights, examples):
    network.load_state_dict(weights)
    inputs, labels = next(examples.in_order())
    return int((network.eval()(inputs).argmax(1) != labels).sum())


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.explicit, Phase.generate])
@given(
    st.lists(st.sampled_from(SOUND), min_size=1, max_size=3),
    st.sampled_from([None] * len(UNSOUND) + list(UNSOUND)),
    st.integers(0, 3),
)
@example(SOUND, None, 0)
@example([ReadsNoValues], None, 0)
@example([Tie], None, 0)
@example([Loop], None, 0)
@example([Vmap], None, 0)
def test_any_mix_is_refused_or_exports_what_was_counted(sound, unsound, place):
    blocks = sound[:place] + ([unsound] if unsound else []) + sound[place:]
    torch.manual_seed(place)
    model, data = stack(blocks), SplitDataModule.from_dataset(noise())
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.export, "export", untraceable)  # Slow, and tested elsewhere.
        run = Path(folder, "run")
        try:
            row = pbprior.certify(model, data, config=NOISY, run_dir=run, progress=False).best
        except PBPriorError as refusal:
            assert unsound, refusal
            assert f"\n- {blocks.index(unsound)}" in str(refusal)
            return
        single = pbprior.export(run, run / "out", "drawn", model=model, progress=False)
        exported, examples = load_file(run / "out/model.safetensors"), data.bound_set(0.5)
        assert errors(stack(blocks), exported, examples) == single.measured.errors
        stored = load_file(run / "k0.5/prior.safetensors")
        prior = {name.removeprefix("network."): values for name, values in stored.items()}
        assert errors(stack(blocks), prior, examples) == row.holdout_errors


@pytest.mark.parametrize("block", UNSOUND, ids=lambda block: block.__name__)
def test_the_attribute_is_named_before_any_training(certify, monkeypatch, block):
    monkeypatch.setattr(lightning.Trainer, "fit", lambda *_, **__: pytest.fail("training began"))
    model = stack([Block, block])
    nn.init.zeros_(model[-1].weight)  # It hides every layer before it.
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(PBPriorError, match=UNSOUND[block]):
        certify(model, noise())
    assert same_tensors(model.state_dict(), before)
    assert model.training


class RareClosure(Closure):
    def forward(self, x):
        return self.layer(x) + self.step(x * (x > 50)) if x.max() > 50 else self.layer(x)


def test_a_branch_that_only_the_last_example_takes_is_found(certify):
    inputs, labels = torch.randn(400, 4), torch.arange(400) % 2
    positions = SplitDataModule.from_dataset((torch.arange(400), labels)).bound_set(0.5)
    inputs[positions.inputs(torch.tensor([199]))] = 99
    with pytest.raises(PBPriorError, match="On some inputs"):
        certify(stack([RareClosure]), (inputs, labels))


class Own(lightning.LightningModule):
    def __init__(self, block):
        super().__init__()
        self.layers, self.scale = stack([block]), 1.0
        self.scaled = lambda x: x / self.scale

    def forward(self, x):
        return self.layers(self.scaled(x))

    def training_step(self, batch, _):
        self.scale += float(batch.inputs.abs().mean())
        return functional.cross_entropy(self(batch.inputs), batch.labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def own_loop(model, **options):
    data, callback = SplitDataModule.from_dataset(noise(), batch_size=20), SnapshotCallback([0.5])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(model, data, **options)
    return data, callback


def test_an_own_loop_is_stopped_before_its_first_step():
    model = Own(Closure)
    with pytest.raises(PBPriorError, match=UNSOUND[Closure]):
        own_loop(model)
    assert model.scale == 1


def test_snapshots_that_follow_the_state_of_an_own_loop_are_refused(certify):
    model = Own(Block)
    data, callback = own_loop(model)
    with pytest.raises(PBPriorError, match="attribute scaled, training one copy"):
        certify(model, data, snapshots=callback)


class NeedsArguments(RandomTensor):
    def __init__(self, width):
        super().__init__()


class Optional(nn.Linear):
    def __init__(self, project=False):
        super().__init__(4, 2)
        self.projection, self.unused = torch.randn(4, 4) if project else torch.eye(4), torch.ones(3)

    def forward(self, x):
        return super().forward(x @ self.projection)


def test_arrays_that_a_new_instance_may_lack_are_refused(certify):
    def build():
        return nn.Sequential(NeedsArguments(4), nn.Linear(4, 2))

    for model in (build(), Optional(project=True)):
        with pytest.raises(PBPriorError, match="projection is not in the state_dict"):
            certify(model, noise(), pretrained=True)
    with pytest.raises(PBPriorError, match=UNSOUND[RandomTensor]):
        certify(build, noise())
    assert certify(stack([Constant]), noise()).best.n == 60


class Padded(nn.Module):
    """The fused kernel zeroes padded places, which only real, left-aligned masks bring out."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1)

    def forward(self, x):
        return self.head(self.encoder(self.table(x), src_key_padding_mask=x == 8).mean(1))


class WithoutGradients(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        return super().forward(-x if torch.is_grad_enabled() else x)


def padded():
    return functional.pad(torch.randint(8, (120, 4)), (0, 2), value=8), torch.arange(120) % 2


@pytest.mark.parametrize(
    ("network", "data", "advice"),
    [
        (Attention, lambda: (torch.randn(120, 5, 4), noise()[1]), "masks as booleans"),
        (Padded, padded, "enable_nested_tensor=False"),
        (WithoutGradients, noise, "when gradients are enabled"),
    ],
)
def test_a_class_that_gives_other_outputs_in_a_plain_call_is_refused(
    certify, network, data, advice
):
    with pytest.raises(PBPriorError, match=advice):
        certify(network, data())


@pytest.mark.slow
@pytest.mark.usefixtures("unfused")
def test_turning_fused_attention_off_is_a_declaration_that_the_export_repeats(certify, tmp_path):
    certify(Padded, padded(), run_dir=tmp_path / "run")
    torch.backends.mha.set_fastpath_enabled(True)
    assert "fastpath" in str(pbprior.export(tmp_path / "run", tmp_path / "out", model=Padded()))
