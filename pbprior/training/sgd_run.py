"""One run of SGD, by our LightningModule or the user's: from its start to its final weights."""

import copy
import time
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, distributed, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pbprior.base.devices import full_precision
from pbprior.base.errors import TUNING, PBPriorError, require
from pbprior.base.generators import random_state, set_random_state
from pbprior.base.ranks import Ranks
from pbprior.bounds.risks import Risk
from pbprior.callbacks.snapshot import Snapshot, SnapshotTaker, copy_weights, take_snapshot
from pbprior.data.examples import Examples
from pbprior.data.module import SplitDataModule
from pbprior.data.orders import Feeding, LeadIn, Loader, OnePass
from pbprior.metrics import Totals
from pbprior.networks import forward
from pbprior.training.recipe import Recipe, as_lightning_module
from pbprior.training.sgd import FastSGDModule, SGDModule
from pbprior.training.trainer_options import are_plain
from pbprior.training.trainers import Trainers

# Short epochs are quicker to repeat than to store.
SECONDS_BETWEEN_CHECKPOINTS = 1.0
_LIBRARIES = ("pbprior.", "torch", "lightning", "pytorch_lightning", "contextlib")


@dataclass(frozen=True)
class Trained:
    """The end of a run, and its snapshots. A user's own loop reports no epochs and no error."""

    weights: dict[str, Tensor]
    snapshots: dict[float, Snapshot]
    epochs: int | None = None
    training_error: float | None = None

    def require_error_at_most(self, target: float | None, run: str, section: str) -> None:
        budget = "prior.epochs" if section == "prior" else "trainer.max_epochs"
        if target is not None and self.training_error is not None and self.training_error > target:
            raise PBPriorError(
                f"{run} never reached {section}.target_error = {target}: the training error is "
                f"{self.training_error:.4f} after {self.epochs} epochs. Raise {budget} or the "
                f"target, or change {section}.learning_rate. A target of null accepts any error. "
                f"{TUNING}"
            )


class SGDRun(Callback):
    """Follows the recipe until the error on its examples reaches the target.

    Args:
        network: The untrained one. A copy is trained.
        data: All of S, or a loader of some examples. The run can reach no others.
        ks: Where to take snapshots, if `data` is all of S.
        start: The snapshot that this run continues.
        skipped_batches: For a run that mirrors the full one, the batches before the snapshot.
            It then takes up that run's schedule, dropout masks and augmentations where they were.
        callbacks: Our own. Unlike the user's, they keep the fast steps and the resumption.
        validation: The examples of the module's `validation_step`. With None, it does not run.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        data: SplitDataModule | Loader,
        ks: Sequence[float] = (),
        start: Snapshot | None = None,
        skipped_batches: int | None = None,
        callbacks: Sequence[Callback] = (),
        validation: Examples | None = None,
    ) -> None:
        self.callbacks, self.validation = callbacks, validation
        self.data, self.start, self.skipped_batches = data, start, skipped_batches
        self.examples: Examples = data.examples
        self.network = copy.deepcopy(network).train()
        if recipe.own_steps:
            as_lightning_module(self.network)
        self.recipe = replace(recipe.fresh(self.network), loader_transforms=True)
        self._first_weights = start.weights if start else network.state_dict()
        self._shapes = {name: tensor.shape for name, tensor in self.network.state_dict().items()}
        self._taker = SnapshotTaker(ks, self.network)
        self.snapshots = self._taker.snapshots
        self.epochs, self.training_error, self.status = 0, 1.0, ""
        self._logged = -1
        self._random_state: Tensor | None = None  # That of a checkpoint.
        self._checkpoint: Path | None = None
        if start:
            self.network.load_state_dict(start.weights)

    def train(self, trainers: Trainers, name: str | None, seed: int, **limits: Any) -> Trained:
        """Every rank gets the first rank's weights. With no `name`, nothing is shown or kept."""
        self.ranks: Ranks = trainers.ranks

        def on_all_ranks() -> list[Trained]:
            self._fit(trainers, name, seed, limits)
            mine = Trained(self.weights(), self.snapshots, self.epochs, self.training_error)
            return self.ranks.gather(mine)

        kept = trainers.checkpoints
        found = kept.once(name, list[Trained], on_all_ranks) if name else on_all_ranks()
        # Each rank keeps its own random state, which a mirrored run takes up.
        own = found[self.ranks.rank].snapshots
        snapshots = {
            k: replace(snapshot, random_state=own[k].random_state)
            for k, snapshot in found[0].snapshots.items()
        }
        return replace(found[0], snapshots=snapshots)

    def _fit(self, trainers: Trainers, name: str | None, seed: int, limits: dict[str, Any]) -> None:
        recipe, data = self.recipe, self.data
        held = OnePass(self.validation, data.batch_size) if self.validation else None
        served = _Served(data, held) if isinstance(data, Loader) else data
        limits = limits | {"num_sanity_val_steps": 0}
        limits |= self._when_to_validate(trainers.options) if held else {"limit_val_batches": 0}
        feeding = self._feeding(trainers, seed)
        self.module: Any
        if recipe.own_steps:
            self.module, feeding = self.network, replace(feeding, present=recipe.present)
            for hook in ("train", "val", "test", "predict"):  # Its loaders may hold the bound set.
                vars(self.module)[f"{hook}_dataloader"] = lambda: served.train_dataloader()
            if held:
                held.present = partial(recipe.present, augments=False)
                vars(self.module)["val_dataloader"] = lambda: held
        elif (
            not (recipe.is_own or held)
            and self.ranks.size == 1
            and are_plain(trainers.options | limits)
        ):
            self.module = FastSGDModule(self.network, config=recipe)
            self.module.mixed = str(trainers.options["precision"]).startswith("bf16")
            limits["precision"] = "32-true"
            at_once = trainers.options["log_every_n_steps"]
            feeding = replace(feeding, at_once=at_once, pauses=self._pauses())
        else:
            self.module = SGDModule(self.network, config=recipe)
        if not recipe.own_steps:
            self.module.skipped_batches = self.skipped_batches or 0

        # A user's code may keep state that no checkpoint holds, so such a run starts again.
        is_resumable = bool(name and trainers.checkpoints.folder) and not recipe.is_own
        is_resumed = is_resumable and trainers.checkpoints.has(f"{name} unfinished")
        self._checkpoint = trainers.checkpoints.path(f"{name} unfinished") if is_resumable else None
        self._last_saved = time.monotonic()
        callbacks = [*(recipe.parts.callbacks or ()), *self.callbacks, self]
        if self._taker.ks and not is_resumed:
            callbacks.append(self._taker)
        stage = trainers.stage(name, seed, self, callbacks, recipe.is_own, is_resumable, **limits)
        earlier = data.feeding
        with stage as trainer, _shown_as_theirs(recipe):
            try:
                data.feeding = feeding
                trainer.fit(self.module, served, ckpt_path=self._checkpoint if is_resumed else None)
            finally:
                data.feeding = earlier
                if isinstance(trainer.train_dataloader, Loader):
                    trainer.train_dataloader.close()

    def _when_to_validate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """As in the user's own Trainer, where these two also hold back early stopping."""
        return {name: options[name] for name in ("val_check_interval", "min_epochs", "min_steps")}

    def _feeding(self, trainers: Trainers, seed: int) -> Feeding:
        recipe = self.recipe
        mirrors_full_run = self.start is None or self.skipped_batches is not None
        return Feeding(
            self.ranks,
            drop_last=recipe.is_own and recipe.form.drop_last,
            workers=trainers.workers,
            transform=recipe.transform,
            augments=True,
            seed=recipe.seed if mirrors_full_run else seed,
            skipped=self.skipped_batches or 0,
        )

    def _pauses(self) -> list[int]:
        """The numbers of examples after which a snapshot is due."""
        data = self.data
        return (
            list(map(data.prior_size, self._taker.ks)) if isinstance(data, SplitDataModule) else []
        )

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict`, without entries that a hook added, such as a loss's class weights."""
        state = copy_weights(self.network)
        changed = [
            n for n, shape in self._shapes.items() if n not in state or state[n].shape != shape
        ]
        require(
            not changed,
            f"A hook such as setup() replaces or reshapes {', '.join(changed[:3])}, so the trained "
            "weights would not fit a new instance. Make those layers in __init__.",
        )
        return {name: state[name] for name in self._shapes}

    @property
    def steps(self) -> int:
        is_fast = isinstance(self.module, FastSGDModule)
        return self.module.steps if is_fast else self.module.global_step

    def state_dict(self) -> dict[str, Any]:
        """For Lightning's checkpoint. A user's own ModelCheckpoint gets none of it."""
        if self._checkpoint is None:
            return {}
        mine = {
            "random_state": random_state(self.module.device),
            "snapshots": {k: asdict(snapshot) for k, snapshot in self.snapshots.items()},
        }
        return {"epochs": self.epochs, "ranks": self.ranks.gather(mine)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mine = state["ranks"][self.ranks.rank]
        self.epochs, self._random_state = state["epochs"], mine["random_state"]
        self.snapshots |= {k: Snapshot(**fields) for k, fields in mine["snapshots"].items()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(
            trainer.ckpt_path is None or Path(trainer.ckpt_path) == self._checkpoint,
            f"Lightning would start this stage from the checkpoint {trainer.ckpt_path}, which may "
            "have seen the bound set. Remove the callback or the plug-in that asks for it.",
        )
        # A folder of this run alone, so that no file reaches another run, or replaces the user's.
        for number, callback in enumerate(_checkpointers(trainer)):
            callback.dirpath = str(Path(trainer.default_root_dir, f"checkpoints {number}"))

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if self.recipe.own_steps:  # Lightning has put those of configure_callbacks after this one.
            trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is self)
        if self._random_state is not None:
            return set_random_state(pl_module.device, self._random_state)
        self._restore_first_weights()
        if self.start and self.start.optimizer_state:
            optimizer, state = trainer.optimizers[0], copy.deepcopy(self.start.optimizer_state)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        if self.start and self.skipped_batches is not None:
            set_random_state(pl_module.device, self.start.random_state)
            self._skip_schedule(trainer, self.skipped_batches // trainer.accumulate_grad_batches)

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, index: int) -> None:
        # The module's first hooks run after ours.
        if not (index or self.epochs or self.recipe.pretrained):
            self._restore_first_weights()

    def _restore_first_weights(self) -> None:
        """A hook or a callback may have made layers anew, or loaded another run's weights."""
        if not self.recipe.is_own or (self.recipe.pretrained and not self.start):
            return
        now, first = self.weights(), self._first_weights
        names = dict(self.network.named_parameters()).keys() & first
        # Buffers alone may change, as when setup() scales the inputs by this run's examples.
        if self.start or not all(torch.equal(now[name], first[name].cpu()) for name in names):
            self.network.load_state_dict(first, strict=False)

    def _skip_schedule(self, trainer: Trainer, steps: int) -> None:
        """Our own schedule is told of the skipped batches. A user's is stepped past them."""
        for config in trainer.lr_scheduler_configs:
            is_ours = not self.recipe.own_steps and config.name == SGDModule.SCHEDULE
            if config.interval == "step" and not (is_ours or config.reduce_on_plateau):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # It warns that no step was taken yet.
                    for _ in range(steps):
                        self.module.lr_scheduler_step(config.scheduler, None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        due = self.steps // getattr(trainer, "log_every_n_steps", 1)
        if due > self._logged and (loss := _loss_in(outputs)) is not None:
            self._logged = due
            overall = self.ranks.total(loss * trainer.accumulate_grad_batches) / self.ranks.size
            self._require_finite([overall])
            self._record({"sgd/loss": overall.item()})
        for config in trainer.lr_scheduler_configs:  # A OneCycleLR fails after its last step.
            end = getattr(config.scheduler, "total_steps", None)
            if end is not None and config.scheduler.last_epoch >= end:
                trainer.should_stop = True

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Each rank validates on all the examples, and must find the same values.
        self.ranks.copy_from_first(list(self.network.buffers()))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require_finite(list(self.network.parameters()))
        self.epochs += 1
        self.status = f"epoch {self.epochs}"
        target = self.recipe.settings.target_error
        if target is not None and self._measure_error() <= target:
            trainer.should_stop = True
        goes_on = self.epochs != trainer.max_epochs and not trainer.should_stop
        is_due = time.monotonic() - self._last_saved >= SECONDS_BETWEEN_CHECKPOINTS
        if self._checkpoint and goes_on and self.ranks.first(is_due):
            trainer.save_checkpoint(self._checkpoint, weights_only=False)
            self._last_saved = time.monotonic()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now, since a callback may just have replaced the weights by their average.
        # No certificate has the training error of a prior's run.
        has_changed, target = self._load_best_checkpoint(trainer), self.recipe.settings.target_error
        if (not self.start) if target is None else has_changed:
            self._measure_error()

    def _load_best_checkpoint(self, trainer: Trainer) -> bool:
        """That of the first ModelCheckpoint with a monitor, if it has saved one in this run."""
        first = next((c for c in _checkpointers(trainer) if c.monitor), None)
        if not self.ranks.first(
            first and Path(first.dirpath) in Path(first.best_model_path).parents
        ):
            return False
        if first and self.ranks.is_first:
            # This process has just written it, into a folder that only it knows.
            best = torch.load(first.best_model_path, "cpu", weights_only=False)
            self.module.on_load_checkpoint(best)
            self.module.load_state_dict(best["state_dict"], self.module.strict_loading)
        self.ranks.copy_from_first([*self.network.parameters(), *self.network.buffers()])
        return True

    def _measure_error(self) -> float:
        modes = {module: module.training for module in self.network.modules()}
        self.ranks.copy_from_first(list(self.network.buffers()))
        self.training_error = mean_loss(self.network, self.examples, self.recipe.risk, self.ranks)
        self.network.train()
        for module, training in modes.items():
            module.training = training
        self.status += f", training error {self.training_error:.4f}"
        self._record({"sgd/training_error": self.training_error})
        return self.training_error

    def _record(self, metrics: dict[str, float]) -> None:
        for logger in self.module.loggers:
            logger.log_metrics(metrics, self.steps)

    def _require_finite(self, tensors: Sequence[Tensor]) -> None:
        if all(tensor.isfinite().all() for tensor in tensors):
            return
        section = "prior" if self.start else "sgd"
        rate = f"{section}.learning_rate from {self.recipe.settings.learning_rate}"
        if self.recipe.own_steps or self.recipe.parts.optimizer is not None:
            rate = "the rate of your optimizer"
        raise PBPriorError(
            f"SGD diverged by step {self.steps}: the loss or a weight is not finite. "
            f"Lower {rate}. {TUNING}"
        )


class LeadInRun(SGDRun):
    """The start of the full run, on S_k alone. Its one snapshot, `LAST`, is w_k.

    It also finds which parts of the recipe wait for a metric that it has not `logged`.
    """

    LAST = 1.0

    data: LeadIn
    steps_a_plateau = False

    def _pauses(self) -> list[int]:
        return [self.data.rows_served]

    def _when_to_validate(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"val_check_interval": self.data.served, "check_val_every_n_epoch": 1}

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._restore_first_weights()
        # These act at the end of an epoch, after w_k. Lightning would fail on a missing metric.
        monitors = [c for c in trainer.callbacks if getattr(c, "monitor", None)]
        trainer.callbacks = [c for c in trainer.callbacks if c not in monitors]
        self._followed = [(type(c).__name__, c.monitor) for c in monitors]
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.monitor:
                self._followed.append(("A plateau scheduler", config.monitor))
                config.strict = False
            elif isinstance(config.scheduler, ReduceLROnPlateau) and not self.validation:
                # The module steps it by hand, perhaps in this hook, and names no metric.
                self.steps_a_plateau = is_overridden("validation_step", pl_module)
                vars(pl_module)["on_train_epoch_end"] = lambda: None
        self._last_batch = self.data.served - 1
        self._keep(trainer, seen=0)

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if index == self._last_batch:
            self._keep(trainer, self.data.rows_served)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.logged = sorted(trainer.callback_metrics)
        self.waiting = [pair for pair in self._followed if pair[1] not in self.logged]

    def _keep(self, trainer: Trainer, seen: int) -> None:
        snapshot = take_snapshot(trainer, self.network, seen)
        self.snapshots[self.LAST] = replace(snapshot, weights=self.weights())


def mean_loss(network: nn.Module, examples: Examples, risk: Risk, ranks: Ranks) -> float:
    """As a share of the risk's limit. It leaves the network in eval mode."""
    device = forward.device_of(network.eval())
    losses = Totals(1, ranks.size > 1).to(device)
    with full_precision(device):
        for batch in examples.in_order(part=ranks.share(len(examples))):
            inputs, labels = batch.to(device)
            losses.update(risk.counted(forward.logits(network, inputs), labels).sum())
    return int(losses.compute()) / (len(examples) * risk.levels)


class _Served(LightningDataModule):
    """A DataModule that holds nothing but the examples of one run."""

    def __init__(self, loader: Loader, validation: OnePass | None) -> None:
        super().__init__()
        self.validation = validation
        self.loader, self.examples, self.batch_size = loader, loader.examples, loader.batch_size

    def train_dataloader(self) -> Loader:
        return self.loader

    def val_dataloader(self) -> OnePass | None:
        return self.validation


def _checkpointers(trainer: Any) -> list[Any]:
    """The ModelCheckpoints, of either lightning or pytorch_lightning."""
    return [callback for callback in trainer.callbacks if hasattr(callback, "best_model_path")]


def _loss_in(outputs: Any) -> Tensor | None:
    """The loss in a `training_step`'s result, as Lightning passes it to a callback."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss.detach().float().mean() if isinstance(loss, Tensor) else None


@contextmanager
def _shown_as_theirs(recipe: Recipe) -> Iterator[None]:
    """Reports an exception in training with the last line of the user's code that it passed."""
    try:
        yield
    except (PBPriorError, OSError, distributed.DistError):
        raise
    except Exception as error:
        require(
            "more than 1 value per channel" not in str(error),
            "Batch norm cannot train on a batch of one example. Raise data.batch_size, or the "
            "smallest k above 0.",
        )
        places = [
            f" in {frame.f_code.co_name} ({frame.f_code.co_filename}, line {line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not str(frame.f_globals.get("__name__")).startswith(_LIBRARIES)
        ]
        if not (places or recipe.is_own):
            raise
        remedy = ", or set sgd.own_steps to false for our recipe" * recipe.own_steps
        raise PBPriorError(
            f"Your model or recipe fails{''.join(places[-1:])}: {error!r}. Mend it{remedy}."
        ) from error
