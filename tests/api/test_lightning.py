"""The two modules under a stock Trainer, and a user's loggers and callbacks under ours."""

import copy
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pbprior
from pbprior import PBPriorError, PosteriorModule, SGDModule, SplitDataModule
from pbprior.callbacks import SnapshotCallback
from pbprior.networks import FullyConnected
from tests.api.conftest import QUICK

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = {"monte_carlo": {"max_trials": 1000}}


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**quiet | {"accelerator": "cpu", "enable_model_summary": False} | options)


def arrays(n=600):
    inputs = torch.randn(n, 4, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :3].argmax(1)


def snapshots_of(network, ks=(0.5,)):
    data, snapshots = SplitDataModule.from_dataset(arrays(), batch_size=10), SnapshotCallback(ks)
    module = SGDModule(network, config={"sgd": {"learning_rate": 0.05}})
    trainer(max_epochs=1, callbacks=[snapshots]).fit(module, data)
    return snapshots, data


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    return snapshots_of(nn.Linear(4, 3))


@pytest.mark.slow
def test_the_example_certifies_what_certify_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/stock_trainer.py"))
    config = {"posterior": {"steps": 200}, "certify": "gibbs"}
    given = {"snapshots": ran["snapshots"], "config": config, "progress": False}
    same = pbprior.certify(ran["network"], ran["data"], **given)
    assert ran["posterior"].certificate.bound == pytest.approx(same.bound, rel=0.1)
    logged = pd.read_csv(next(Path("logs").rglob("metrics.csv")))
    assert logged["posterior/kl"].notna().any()
    assert 0 <= logged["bound"].iloc[-1] - ran["posterior"].certificate.bound < 1e-7


def test_the_plain_module_learns_from_the_bound_set_as_the_fast_one_does():
    snapshots, data = snapshots_of(network := nn.Linear(4, 3), ks=[0])
    config = SMALL | {"prior": {"variances": [0.3]}, "posterior": {"steps": 100}}
    posterior = PosteriorModule.from_snapshot(snapshots, data, 0, config=config)
    (run := trainer(max_steps=100)).fit(posterior, data)
    assert posterior.certificate is None
    (found,) = run.validate(posterior, data, verbose=False)
    fast = pbprior.certify(network, data, snapshots=snapshots, config=config, progress=False)
    assert found["kl"] > 10
    trained = copy.deepcopy(posterior.state_dict())
    posterior.load_state_dict(
        PosteriorModule.from_snapshot(snapshots, data, 0, config=config).state_dict()
    )
    assert run.validate(posterior, data, verbose=False)[0]["kl"] < 1
    posterior.load_state_dict(trained)
    assert found["bound"] == pytest.approx(fast.best.bound, rel=0.1)
    inputs, labels = arrays(3000)
    error = (posterior(inputs).argmax(1) != labels).double().mean().item()
    assert found["bound"] > error == pytest.approx(found["empirical_risk"], abs=0.04)


def test_the_callbacks_ks_and_every_validation_share_delta():
    snapshots, data = snapshots_of(nn.Linear(4, 3), ks=[0.25, 0.5])
    spent, draws = [], set()
    for _ in range(2):
        posterior = PosteriorModule.from_snapshot(snapshots, data, 0.5, config=SMALL)
        for _ in range(2):
            trainer().validate(posterior, data, verbose=False)
            budget = posterior.certificate.best.budget
            spent.append(budget.pac_bayes_delta + budget.monte_carlo_delta)
            draws.add(posterior.certifier.monte_carlo.seed)
    assert spent == pytest.approx([0.025 / 2, 0.025 / 6, 0.025 / 12, 0.025 / 20])
    assert len(draws) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"limit_val_batches": 1},
        {"fast_dev_run": True},
        {"overfit_batches": 1},
        {"precision": "bf16-true"},
    ],
    ids=str,
)
def test_a_trainer_that_would_miscount_is_refused(fitted, options):
    posterior = PosteriorModule.from_snapshot(*fitted, 0.5)
    with pytest.raises(PBPriorError, match=f"trainer.{next(iter(options))}"):
        trainer(**options).validate(posterior, fitted[1])


def test_only_the_priors_own_split_is_counted(fitted):
    class Repeats(SplitDataModule):
        def val_dataloader(self):
            return DataLoader(TensorDataset(*arrays(300)), 100)

    posterior = PosteriorModule.from_snapshot(*fitted, 0.5)
    for data, message in (
        (DataLoader(TensorDataset(*arrays())), "needs its split"),
        (SplitDataModule.from_dataset(arrays(), split_seed=1), "not the data, in the order"),
        (Repeats.from_dataset(arrays()), "Do not replace val_dataloader"),
    ):
        with pytest.raises(PBPriorError, match=message):
            trainer().validate(posterior, data)
    with pytest.raises(PBPriorError, match=r"snapshots at k = \[0.5\]"):
        PosteriorModule.from_snapshot(*fitted, 0.7)


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_both_modules_load_from_a_checkpoint(tmp_path, own):
    def network():
        return nn.Linear(4, 3) if own else FullyConnected((4,), 3, [8])

    module, (inputs, labels) = (
        SGDModule(network(), config={"sgd": {"learning_rate": 0.03}}),
        arrays(),
    )
    loader, given = (
        DataLoader(TensorDataset(inputs, labels), 20),
        {"network": network()} if own else {},
    )
    (run := trainer(max_epochs=8)).fit(module, loader, loader)
    assert run.callback_metrics["val_error"] < 0.3
    run.save_checkpoint(tmp_path / "sgd.ckpt")
    loaded = SGDModule.load_from_checkpoint(tmp_path / "sgd.ckpt", **given)
    assert torch.equal(loaded(inputs), module(inputs))

    snapshots, data = snapshots_of(network())
    posterior = PosteriorModule.from_snapshot(snapshots, data, 0.5, config=SMALL)
    (run := trainer(max_steps=5)).fit(posterior, data)
    run.save_checkpoint(tmp_path / "posterior.ckpt")
    loaded = PosteriorModule.load_from_checkpoint(tmp_path / "posterior.ckpt", **given)
    assert run.validate(loaded, data) == run.validate(posterior, data)
    assert loaded.certificate == posterior.certificate
    run.save_checkpoint(tmp_path / "certified.ckpt")
    loaded = PosteriorModule.load_from_checkpoint(tmp_path / "certified.ckpt", **given)
    assert torch.equal(*((torch.manual_seed(0), one(inputs))[1] for one in (loaded, posterior)))
    if own:
        for kind, name in ((SGDModule, "sgd"), (PosteriorModule, "posterior")):
            with pytest.raises(PBPriorError, match="never allowed to import code"):
                kind.load_from_checkpoint(tmp_path / f"{name}.ckpt")


class Recording(Logger):
    name, version = "recording", 0

    def __init__(self):
        super().__init__()
        self.events = []

    def log_metrics(self, metrics, step=None):
        self.events += [(name, step, value) for name, value in metrics.items()]

    def log_hyperparams(self, params):
        self.settings = params

    def finalize(self, status):
        self.events.append(status)


def test_any_logger_gets_the_curves_and_the_bound_against_k(certify, tmp_path):
    mine, csv = Recording(), CSVLogger(tmp_path / "csv")
    config = QUICK | {"trainer": QUICK["trainer"] | {"logger": [mine, csv]}}
    found = certify(nn.Linear(4, 3), arrays(), [0.25, 0.5], config=config, run_dir=tmp_path / "run")
    expected = [(25, found.rows[0].bound), (50, found.rows[1].bound)]
    assert [event[1:] for event in mine.events if event[0] == "by_k_times_100/bound"] == expected
    assert (mine.events.index("success"), mine.settings["delta"]) == (len(mine.events) - 1, 0.05)
    table = pd.read_csv(Path(csv.log_dir, "metrics.csv"))
    assert table["by_k_times_100/bound"].dropna().tolist() == pytest.approx(
        [b for _, b in expected]
    )
    assert {"SGD/sgd/loss", "posterior_k0.5/posterior/kl"} <= set(table)
    assert list((tmp_path / "run/tensorboard/SGD").glob("events*"))


class Unreachable(Recording):
    """Its server is down until the end, and then takes only the names that MLflow takes."""

    @property
    def version(self):
        raise ConnectionError

    def log_metrics(self, metrics, step=None):
        raise ConnectionError

    def log_hyperparams(self, params):
        self.settings = [re.fullmatch(r"[A-Za-z0-9_\-. /]+", name)[0] for name in params]


@pytest.mark.slow
def test_no_error_of_a_logger_loses_the_certificate(certify, tmp_path):
    logger, (inputs, labels) = Unreachable(), arrays()
    names, risk = ["<5", ">5", "=5"], {"kind": "cost", "costs": {"<5": 1, ">5": 2, "=5": 3}}
    config = QUICK | {"trainer": QUICK["trainer"] | {"logger": logger}}
    data = inputs, [names[label] for label in labels]
    with pytest.warns(UserWarning, match="Your Unreachable fails"):
        certify(nn.Linear(4, 3), data, risk=risk, config=config, run_dir=tmp_path)
    assert (tmp_path / "certificate.json").exists()
    assert len({name for name in logger.settings if name.startswith("risk.costs.")}) == 3
    assert logger.events == ["success"]


class Halves(Callback):
    runs = 0

    def on_train_end(self, trainer, module):
        self.runs += 1
        for parameter in module.parameters():
            parameter.data /= 1 + self.runs


def test_each_run_gets_its_own_copy_of_a_callback_which_shapes_the_prior(certify, tmp_path):
    weights = []
    averaging = callbacks.StochasticWeightAveraging(0.05, 1)
    monitor = {"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}
    harmless = [monitor, callbacks.EarlyStopping("train_loss", patience=9)]
    for number, given in enumerate([harmless, [halves := Halves()], [averaging]]):
        config = QUICK | {"trainer": QUICK["trainer"] | {"callbacks": given}, "certify": "prior"}
        certify(lambda: nn.Linear(4, 3), arrays(), config=config, run_dir=tmp_path / str(number))
        weights.append(pbprior.load(tmp_path / str(number), nn.Linear(4, 3)).module.weight)
    assert (torch.equal(weights[0], 2 * weights[1]), halves.runs) == (True, 0)
    assert not torch.allclose(weights[0], weights[2])


@pytest.mark.parametrize("kind", [callbacks.EarlyStopping, callbacks.ModelCheckpoint])
def test_a_callback_that_follows_an_unknown_metric_is_refused_before_training(
    certify, tmp_path, kind
):
    config = QUICK | {"trainer": QUICK["trainer"] | {"callbacks": [kind(monitor="val_los")]}}
    with pytest.raises(PBPriorError, match=f"{kind.__name__} follows val_los, .* val_loss"):
        certify(nn.Linear(4, 3), arrays(), config=config, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
