"""Runs each stage in a Trainer of its own, with its own seed, callbacks and log."""

import inspect
import logging
import signal
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import distributed

from pbprior.base.errors import PBPriorError, require
from pbprior.base.generators import seed_others, seeded
from pbprior.base.seeds import derive
from pbprior.callbacks.progress import StageProgress
from pbprior.data.module import SplitDataModule
from pbprior.data.orders import Feeding, LeadIn, Loader
from pbprior.posterior.module import PosteriorModule
from pbprior.training import trainer_options
from pbprior.training.launch import launch, require_usable
from pbprior.training.loggers import StageLogger
from pbprior.training.recipe import Recipe
from pbprior.training.sgd_run import SGDRun

_LIBRARIES = ("pbprior.", "torch", "lightning", "pytorch_lightning", "contextlib")
# Every option is passed, since Lightning would fill in a missing one from PL_TRAINER_* variables.
_DEFAULTS = {name: p.default for name, p in inspect.signature(Trainer).parameters.items()}
# The user's Trainer options are for SGD, so these keep their plain values for the posterior.
_POSTERIOR_TRAINER: dict[str, Any] = {
    "max_epochs": 1,
    "min_epochs": None,
    "min_steps": None,
    "precision": "32-true",
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": None,
    "log_every_n_steps": 1,
}


class Trainers:
    """Makes each stage's Trainer. The constructor starts the other ranks, if there are any."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = trainer_options.checked(options)
        try:
            with _quiet_lightning(), _restoring_determinism():
                self.ranks, self.device, self._cluster = launch(self.options)
                self._trainer({"precision": None}, [], [])
        except (MisconfigurationException, RuntimeError, TypeError, ValueError) as error:
            raise PBPriorError(
                f"The trainer's settings cannot be used here: {error} Check trainer.accelerator "
                "and trainer.devices, or leave them out."
            ) from error
        require_usable(self.device)
        wanted = self.options.get("enable_progress_bar") is not False
        self.show_progress = wanted and self.ranks.is_first
        self.log_dir: Path | None = None
        self.workers = 0
        precision = self.options.get("precision")
        self.options["precision"] = trainer_options.precision_for(self.device, precision)

    @property
    def loggers(self) -> list[Logger]:
        """The loggers that the user gave."""
        return self.options["logger"] or []

    def fit_posterior(self, module: PosteriorModule) -> None:
        name, seed = module.certifier.name, derive(module.certifier.seed, "posterior")
        with self._stage(f"posterior {name}", seed, module, **_POSTERIOR_TRAINER) as trainer:
            trainer.fit(module)

    def validate(self, module: PosteriorModule) -> None:
        name, options = f"Monte Carlo {module.certifier.name}", {"precision": "32-true"}
        with self._stage(name, 0, module, logged=False, **options) as trainer:
            trainer.validate(module, verbose=False)

    def fit_sgd(
        self,
        name: str | None,
        run: SGDRun,
        data: SplitDataModule | Loader,
        seed: int,
        **limits: Any,
    ) -> None:
        """Afterwards the run holds the first rank's weights, on every rank."""
        recipe = run.recipe = replace(run.recipe, loader_transforms=True)
        options, earlier = self.options | limits, data.feeding
        served = _Served(data) if isinstance(data, Loader) else data
        is_fresh = run.resume and run.skipped_batches is None  # Others mirror the full run's draws.
        feeding = Feeding(
            self.ranks,
            drop_last=recipe.is_own and recipe.form.drop_last,
            workers=self.workers,
            transform=recipe.transform,
            seed=seed if is_fresh else recipe.seed,
            skipped=run.skipped_batches or 0,
        )
        fast = not recipe.is_own and self.ranks.size == 1 and trainer_options.are_plain(options)
        run.make_module(fast)
        if recipe.own_steps:
            feeding = replace(feeding, present=recipe.present)
            for hook in ("train", "val", "test", "predict"):  # Its loaders may hold the bound set.
                vars(run.module)[f"{hook}_dataloader"] = lambda: served.train_dataloader()
        elif fast:
            run.module.mixed = str(options["precision"]).startswith("bf16")
            limits["precision"] = "32-true"
            ks = run.snapshot_callback.ks
            pauses = [data.prior_size(k) for k in ks] if isinstance(data, SplitDataModule) else []
            pauses += [data.rows_served] if isinstance(data, LeadIn) else []
            feeding = replace(feeding, at_once=options["log_every_n_steps"], pauses=pauses)
        # Validation data could steer a prior.
        limits |= {"limit_val_batches": 0, "num_sanity_val_steps": 0}
        with self._stage(name, seed, run, **limits) as trainer, _shown_as_theirs(recipe):
            try:
                data.feeding = feeding
                trainer.fit(run.module, served)
            finally:
                data.feeding = earlier
        if self.ranks.size > 1:
            run.restore(self.ranks.first(run.finished_state()))

    @contextmanager
    def _stage(
        self, name: str | None, seed: int, source: Any, logged: bool = True, **overrides: Any
    ) -> Iterator[Trainer]:
        """`source` is an SGDRun or a posterior. With no `name`, nothing is logged or shown."""
        # Under SLURM, a Trainer loads any hpc_ckpt_* file in its root folder, so that is empty.
        with (
            _quiet_lightning(),
            _restoring_determinism(),
            seeded(seed),
            _stopping_plainly(),
            TemporaryDirectory() as root,
        ):
            is_run = isinstance(source, SGDRun)
            callbacks = [_Seeding(seed), *(source.callbacks if is_run else ())]
            if name and self.show_progress:
                callbacks.append(StageProgress(name, source))
            loggers: list[Logger] = [StageLogger(each, name) for each in self.loggers if logged]
            if name and logged and self.log_dir and self.options["logger"] is not False:
                folder = name.replace(" ", "_")
                loggers.append(TensorBoardLogger(self.log_dir, folder, "", default_hp_metric=False))
            if is_run and source.recipe.is_own and not loggers:  # The user's code may need one.
                loggers.append(TensorBoardLogger(root, default_hp_metric=False))
            trainer = self._trainer(overrides | {"default_root_dir": root}, loggers, callbacks)
            yield trainer
            if trainer.received_sigterm:  # Lightning ignores one that comes at the end of a stage.
                raise SIGTERMException

    def _trainer(
        self, overrides: Mapping[str, Any], loggers: list[Logger], callbacks: list[Callback]
    ) -> Trainer:
        # Buffers are shared once at the end of a stage, not in every step.
        ddp: dict[str, Any] = {"find_unused_parameters": True, "broadcast_buffers": False}
        fixed: dict[str, Any] = {
            "logger": loggers or False,
            "callbacks": callbacks,
            "enable_progress_bar": any(isinstance(c, ProgressBar) for c in callbacks),
            "enable_checkpointing": any(isinstance(c, Checkpoint) for c in callbacks),
            "enable_model_summary": False,
            # Lightning's sampler would shuffle and pad. Our loader divides each batch instead.
            "use_distributed_sampler": False,
            "strategy": DDPStrategy(**ddp) if self.ranks.size > 1 else "auto",
            "plugins": [self._cluster],
        }
        return Trainer(**(_DEFAULTS | self.options | dict(overrides) | fixed))


class _Served(LightningDataModule):
    """A DataModule that holds nothing but the examples of one run."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self.loader, self.examples, self.batch_size = loader, loader.examples, loader.batch_size

    def train_dataloader(self) -> Loader:
        return self.loader


class _Seeding(Callback):
    """A stage starts from its seed alone. The ranks share one order, and draw their own noise."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(
            trainer.ckpt_path is None,
            f"Lightning would start this stage from the checkpoint {trainer.ckpt_path}, which may "
            "have seen the bound set. Remove the callback or the plug-in that asks for it.",
        )
        torch.manual_seed(self.seed)  # DDP has just reset the seed to that of `seed_everything`.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_rank:
            torch.manual_seed(derive(self.seed, "rank", trainer.global_rank))
            seed_others(derive(self.seed, "rank", trainer.global_rank))


@contextmanager
def _restoring_determinism() -> Iterator[None]:
    """A Trainer sets `deterministic` and `benchmark` for the whole process."""
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def _stopping_plainly() -> Iterator[None]:
    interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:  # Lightning would exit with status 0.
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:  # Lightning turns Ctrl-C into this, and ignores it from then on.
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, interrupt)
        raise KeyboardInterrupt from None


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


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Lightning would repeat its hardware report and its hints for each of a dozen Trainers."""
    names = "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
