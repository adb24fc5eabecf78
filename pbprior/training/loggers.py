"""The user's loggers. None of their errors ends a run."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger

from pbprior.base.errors import one_line


class StageLogger(Logger):
    """Puts the stage's name before each metric, and leaves the logger open for the next stage.

    With no `stage`, it logs nothing.
    """

    def __init__(self, logger: Logger, stage: str | None) -> None:
        super().__init__()
        self.logger, self.prefix = logger, stage and re.sub(r"[^\w.]", "_", stage.replace("=", ""))
        self._has_failed = False

    # Some loggers ask their server for these.
    name = property(lambda self: self._tried(lambda: self.logger.name))
    version = property(lambda self: self._tried(lambda: self.logger.version))
    save_dir = property(lambda self: self._tried(lambda: self.logger.save_dir))
    log_dir = property(lambda self: self._tried(lambda: self.logger.log_dir))

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        if self.prefix:
            named = {f"{self.prefix}/{name}": value for name, value in metrics.items()}
            self._tried(lambda: self.logger.log_metrics(named, step))

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run logs its settings once."""

    def finish(self, settings: Mapping[str, Any], rows: Iterable[tuple[dict, int]]) -> None:
        """Logs the run's settings, and each row's metrics at its step, and closes the logger."""
        named = {_portable(name): value for name, value in settings.items()}
        self._tried(lambda: self.logger.log_hyperparams(named))
        for row in rows:
            self._tried(partial(self.logger.log_metrics, *row))
        self._tried(lambda: self.logger.finalize("success"))

    def _tried(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:  # The user's own code, so anything can be raised.
            if not self._has_failed:
                message = f"Your {type(self.logger).__name__} fails, and misses values: {error!r}"
                warnings.warn(one_line(message), stacklevel=1)
            self._has_failed = True
            return None

    def __getattr__(self, name: str) -> Any:
        """Such as `experiment`, which a user's `training_step` may call."""
        if name == "logger":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self.logger, name)


def _portable(key: str) -> str:
    """MLflow takes few characters, and a key may hold a class's name. Others become their codes."""
    return re.sub(r"[^A-Za-z0-9_\-. /]", lambda found: f"_{ord(found[0]):x}_", key)
