"""A user's LightningDataModule. Only its loaders are kept, since it holds the bound set."""

from typing import Any

from torch.utils.data import DataLoader

from pbprior.base.errors import PBPriorError, require
from pbprior.base.generators import seeded

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_LIBRARIES = ("lightning", "pytorch_lightning", "pbprior")


def loaders_of(given: Any, test: Any) -> tuple[Any, Any, int | None]:
    """The training data, the test data and the batch size. Any other data passes through."""
    # The packages lightning and pytorch_lightning each have their own class.
    base = next((c for c in type(given).__mro__[::-1] if c.__name__ == "LightningDataModule"), None)
    if base is None:
        return given, test, None

    def defines(hook: str) -> bool:
        return getattr(getattr(given, hook), "__func__", None) is not getattr(base, hook)

    require_no_transfer_hooks(given)
    has_test = test is None and defines("test_dataloader")
    try:
        with seeded(0):  # So that a random_split is the same on every rank, and on resuming.
            given.prepare_data()
            for stage in ("fit", "test") if has_test else ("fit",):
                given.setup(stage)
            train, test = given.train_dataloader(), given.test_dataloader() if has_test else test
    except Exception as error:  # The user's own code, so anything can be raised.
        raise PBPriorError(f"Your {type(given).__name__} fails: {error!r}. Mend it.") from error
    train, test = _only(train, "train"), _only(test, "test") if has_test else test
    return train, test, train.batch_size


def require_no_transfer_hooks(owner: Any) -> None:
    """A Trainer runs these hooks before `forward`, and a stored network does not."""
    for name in _TRANSFER_HOOKS:
        hook = getattr(owner, name, None)
        require(
            hook is None or getattr(hook, "__module__", "").partition(".")[0] in _LIBRARIES,
            f"Your {type(owner).__name__} has the batch transfer hook {name}, which the certified "
            "network would not run. Remove it. Move what prepares inputs into forward, and what "
            "augments them into training_step or augment=.",
        )


def _only(loaders: Any, stage: str) -> DataLoader:
    loader = loaders[0] if isinstance(loaders, list | tuple) and len(loaders) == 1 else loaders
    require(
        isinstance(loader, DataLoader),
        f"Your DataModule's {stage}_dataloader returns a {type(loader).__name__}. Return one "
        "DataLoader, or pass the data as dataset and test.",
    )
    return loader
