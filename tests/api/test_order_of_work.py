"""Each prior is finished before the user's code is handed any later example."""

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from pbprior import PBPriorError
from pbprior.networks import FullyConnected
from tests.api.conftest import QUICK

ROWS, KS = 240, [0.25, 0.5]


def coin_flips():
    """There are more features than rows, so a linear model can fit whatever it is shown."""
    return torch.randn(ROWS, 300), torch.randint(2, (ROWS,))


def remembering(inputs, labels):
    """A module that ends every step by fitting all that any instance has got hold of."""
    memory = {}

    class Remembers(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(300, 2, bias=False)

        def forward(self, x):
            for row in x:
                memory.setdefault(row[0].item(), None)
            return self.layer(x)

        def train_dataloader(self):
            return DataLoader(TensorDataset(inputs, labels), 50)

        val_dataloader = train_dataloader

        def on_train_start(self):
            served = self.trainer.datamodule.train_dataloader(), self.trainer.train_dataloader
            for loader in (self.train_dataloader(), self.val_dataloader(), *served):
                for x, _ in loader:
                    self(x)

        def training_step(self, batch, _):
            return functional.cross_entropy(self(batch[0]), batch[1])

        def on_before_zero_grad(self, _):
            known = torch.tensor([value in memory for value in inputs[:, 0].tolist()])
            targets = 20.0 * functional.one_hot(labels[known], 2) - 10
            self.layer.weight.data.copy_(torch.linalg.lstsq(inputs[known], targets).solution.T)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    return Remembers(), memory


@pytest.mark.parametrize(
    "prior",
    [
        {"kind": "snapshot"},
        {"kind": "zero"},
        {"kind": "continued", "epochs": [1, 2]},
        {"kind": "continued", "order": "mirrored"},
        {"kind": "ensemble", "members": 2},
    ],
    ids=lambda prior: "-".join(map(str, prior.values())),
)
def test_a_module_that_remembers_everything_gets_a_true_bound(certify, prior):
    data = coin_flips()
    model, memory = remembering(*data)
    config = QUICK | {"prior": QUICK["prior"] | prior, "data": {"batch_size": 40}}
    found = certify(model, data, KS, config=config)
    assert set(data[0][:, 0].tolist()) <= set(memory)
    assert found.sgd["training_error"] == 0
    assert min(bounded.bound for bounded in (*found.rows, *found.deployable.candidates)) > 0.5
    assert all(row.holdout_errors > 0.38 * row.n for row in found.rows)
    assert any("only from the batches" in line for line in found.assumptions)


def test_a_loss_may_keep_state_in_a_closure_and_never_meets_the_bound_set_early(certify):
    met = []

    def loss(scores, labels):
        met.append(len(labels))
        return functional.cross_entropy(scores, labels)

    config = QUICK | {"prior": {"kind": "snapshot"}, "data": {"batch_size": 50}}
    certify(nn.Linear(300, 2), coin_flips(), KS, loss=loss, config=config)
    # A trial and a lead-in within 60 examples, a lead-in within 120, and the full run.
    assert met == [50, 50, 50, 50, 50, 50, 50, 50, 40]


def test_a_lookup_of_only_the_latest_examples_is_refused(certify):
    latest = {}

    class LooksUp(nn.Linear):
        def forward(self, x):
            known = [latest.get(row[0].item(), 0.0) for row in x]
            return super().forward(x) + 100 * torch.tensor(known)[:, None]

    class Fills(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = LooksUp(300, 1)

        def forward(self, x):
            return self.layer(x)

        def training_step(self, batch, index):
            if index > 2:  # Never within S_k.
                latest.update(zip(batch[0][:, 0].tolist(), batch[1] - 0.5, strict=True))
            return self(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)

    with pytest.raises(PBPriorError, match="training one copy of the network changes another"):
        certify(Fills(), coin_flips(), config=QUICK | {"data": {"batch_size": 40}})


def test_a_function_inside_one_of_torchs_layers_counts_as_the_users_code(certify):
    network = FullyConnected((300,), 2, [4])
    assert not any("only from the batches" in a for a in certify(network, coin_flips()).assumptions)
    network.head.activation = lambda x: x
    assert any("only from the batches" in a for a in certify(network, coin_flips()).assumptions)
