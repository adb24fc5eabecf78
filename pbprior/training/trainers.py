"""Runs each stage in a Trainer of its own, with its own seed, callbacks and log."""

import logging
import signal
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from pbprior.base.errors import PBPriorError
from pbprior.base.generators import seed_others, seed_torch, seeded
from pbprior.base.seeds import derive
from pbprior.callbacks.progress import StageProgress
from pbprior.training import trainer_options
from pbprior.training.checkpoints import Checkpoints
from pbprior.training.launch import launch, require_usable
from pbprior.training.loggers import StageLogger


class Trainers:
    """Makes each stage's Trainer. The constructor starts the other ranks, if there are any.

    A run with a folder sets `log_dir` and `checkpoints`.
    """

    def __init__(self, options: Mapping[str, Any], workers: int = 0) -> None:
        self.options = trainer_options.checked(options)
        try:
            with _quiet_lightning(), _restoring_determinism():
                self.ranks, self.device, self._cluster = launch(self.options)
                self._trainer({"precision": None, "plugins": [self._cluster]}, [], [])
        except (MisconfigurationException, RuntimeError, TypeError, ValueError) as error:
            raise PBPriorError(
                f"The trainer's settings cannot be used here: {error} Check trainer.accelerator "
                "and trainer.devices, or leave them out."
            ) from error
        require_usable(self.device)
        wanted = self.options["enable_progress_bar"] is not False
        self.show_progress = wanted and self.ranks.is_first
        self.log_dir: Path | None = None
        self.checkpoints = Checkpoints()
        self.workers = workers
        precision = self.options.get("precision")
        self.options["precision"] = trainer_options.precision_for(self.device, precision)

    @property
    def loggers(self) -> list[Logger]:
        """The loggers that the user gave."""
        return self.options["logger"] or []

    @contextmanager
    def stage(
        self,
        name: str | None,
        seed: int,
        source: Any,
        callbacks: Sequence[Callback] = (),
        needs_logger: bool = False,
        resumable: bool = False,
        **overrides: Any,
    ) -> Iterator[Trainer]:
        """A Trainer for one stage. With no `name`, nothing is logged or shown.

        Args:
            source: Its `status` is shown beside the progress bar.
            needs_logger: The user's code runs, and may expect a logger.
            resumable: The Trainer saves and loads through `checkpoints`.
            overrides: Replace the user's options.
        """
        # Under SLURM, a Trainer loads any hpc_ckpt_* file in its root folder, so that is empty.
        with (
            _quiet_lightning(),
            _restoring_determinism(),
            seeded(seed),
            _stopping_plainly(),
            TemporaryDirectory() as root,
        ):
            callbacks = [_Seeding(seed), *callbacks]
            if name and self.show_progress:
                callbacks.append(StageProgress(name, source))
            loggers = [] if overrides.get("logger") is False else self._loggers_for(name)
            if needs_logger and not loggers:
                loggers.append(TensorBoardLogger(root, default_hp_metric=False))
            plugins = [self._cluster, self.checkpoints] if resumable else [self._cluster]
            overrides |= {"default_root_dir": root, "plugins": plugins}
            trainer = self._trainer(overrides, loggers, callbacks)
            yield trainer
            if trainer.received_sigterm:  # Lightning ignores one that comes at the end of a stage.
                raise SIGTERMException

    def _loggers_for(self, stage: str | None) -> list[Logger]:
        loggers: list[Logger] = [StageLogger(logger, stage) for logger in self.loggers]
        if stage and self.log_dir and self.options["logger"] is not False:
            folder = stage.replace(" ", "_")
            loggers.append(TensorBoardLogger(self.log_dir, folder, "", default_hp_metric=False))
        return loggers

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
        }
        # Only a run that validates the user's recipe takes their interval.
        options: dict[str, Any] = self.options | {"val_check_interval": None}
        return Trainer(**(options | dict(overrides) | fixed))


class _Seeding(Callback):
    """A stage starts from its seed alone. The ranks share one order, and draw their own noise."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        seed_torch(self.seed)  # DDP has just reset the seed to that of `seed_everything`.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_rank:
            seed_torch(derive(self.seed, "rank", trainer.global_rank))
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
