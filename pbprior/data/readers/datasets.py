"""Map-style Datasets, DataLoaders with their `collate_fn`, and LightningDataModules."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data
from torch.utils.data import DataLoader

from pbprior.base.errors import PBPriorError, note, require
from pbprior.base.generators import seeded
from pbprior.base.tensors import Inputs, each, tensors
from pbprior.data.examples import LABEL_KEYS, Examples, Form, Tensors, label_key
from pbprior.data.readers.arrays import as_inputs, is_frame, require_finite
from pbprior.data.workers import Workers

# A Dataset up to this size is read once and kept. A larger one is read for each batch.
KEPT_BYTES = 2**30

_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_LIBRARIES = ("lightning", "pytorch_lightning", "pbprior")

Collate = Callable[[list[Any]], Any]


def read(
    dataset: Any,
    collate: Collate | None = None,
    unlabelled: dict[str, Any] | None = None,
    workers: int = 0,
) -> tuple[Examples, np.ndarray, Form]:
    """The inputs with every label 0, the labels as they were given, and the form of an item.

    Items that need no label come with the spec of their inputs, as `unlabelled`.
    """
    lazy = Items.of(dataset, collate, unlabelled)
    require(
        lazy.is_repeatable(),
        "The Dataset returns different inputs each time, so the bound would be for augmented data. "
        "Keep the random steps in its attribute transform, and give a test or validation set of "
        "the same class with plain ones. Or give it plain transforms, and pass the random ones as "
        "augment=, which changes training alone.",
    )
    form = replace(lazy.form, drop_last=isinstance(dataset, DataLoader) and dataset.drop_last)
    if lazy.collate:
        return lazy, lazy.survey(), form
    size = len(lazy) * sum(tensor.nbytes for tensor in tensors(lazy.inputs(torch.tensor([0]))))
    kept, found = [], []
    for inputs, labels in Workers(lazy.read, workers)(torch.arange(len(lazy)).split(256)):
        found += labels
        if size <= KEPT_BYTES:
            kept.append(each(Tensor.clone, inputs))  # Shared memory holds a file open.
    if not kept:
        return lazy, _stacked(found), form
    try:
        joined = iter([torch.cat(parts) for parts in zip(*map(tensors, kept), strict=True)])
    except (RuntimeError, ValueError) as error:
        raise _uneven(error) from error
    return Tensors(each(lambda _: next(joined), kept[0]), lazy.labels), _stacked(found), form


def class_names(dataset: Any) -> list[str] | None:
    """Its `classes`, as torchvision's data sets have them, unless the labels were changed."""
    while isinstance(dataset, data.DataLoader | data.Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    are_changed = getattr(dataset, "target_transform", None)
    if are_changed or not isinstance(names, list | tuple | np.ndarray):
        return None
    are_names = all(isinstance(name, str) and name.strip() for name in names)
    return list(map(str, names)) if are_names and len(set(names)) == len(names) else None


def identifiers(dataset: Any) -> dict[str, list[str]]:
    """The texts of dict items whose keys name an identifier, such as patient_id."""
    dataset = _unwrapped(dataset) if isinstance(dataset, data.DataLoader) else dataset
    first = dataset[0] if isinstance(dataset[0], Mapping) else {}
    if not (keys := [key for key, value in first.items() if isinstance(value, str)]):
        return {}
    from pbprior.data.tables.identifiers import names_identifier  # It imports pandas.

    return {
        key: [dataset[place][key] for place in range(len(dataset))]
        for key in keys
        if names_identifier(str(key))
    }


def _unwrapped(loader: data.DataLoader) -> Any:
    """pbprior makes its own batches, so the sampler must take every example alike."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, data.SubsetRandomSampler):
        return data.Subset(loader.dataset, sampler.indices)
    require(
        isinstance(loader.dataset, data.IterableDataset)
        or type(sampler) in (data.SequentialSampler, data.RandomSampler),
        f"The DataLoader's {type(sampler).__name__} changes the distribution of the examples. Give "
        "its dataset. To weight the classes, set sgd.class_weight or give a loss.",
    )
    return loader.dataset


def _uneven(error: Exception) -> PBPriorError:
    return PBPriorError(
        f"The Dataset's inputs cannot be stacked into a batch ({error}). Return tensors of one "
        "shape, or give a collate_fn that pads them."
    )


def _stacked(labels: list[np.ndarray]) -> np.ndarray:
    require(
        len({label.shape for label in labels}) == 1,
        "The labels differ in length. That is multi-label classification or sequence tagging. "
        'For the first, give every example a row of 0s and 1s, with risk="hamming".',
    )
    return np.array(labels)


class Items(Examples):
    """A Dataset that is read anew for each batch. Every label is 0."""

    def __init__(
        self, dataset: Any, collate: Collate | None, unlabelled: dict | None = None
    ) -> None:
        self.dataset, self.collate = dataset, collate
        self.labelled = unlabelled is None
        self._unlabelled_parts = len((unlabelled or {}).get("tuple", ()))
        self.labels = torch.zeros(len(dataset), dtype=torch.long)
        self.form = Form()
        self._texts: set[str] = set()

    @classmethod
    def of(cls, given: Any, collate: Collate | None, unlabelled: dict | None = None) -> "Items":
        """From a Dataset or a DataLoader."""
        if isinstance(given, DataLoader):
            given, collate = _unwrapped(given), collate or given.collate_fn
        require(
            hasattr(given, "__getitem__")
            and hasattr(given, "__len__")
            and not isinstance(given, data.IterableDataset | str | np.ndarray | Tensor | Mapping)
            and not is_frame(given)
            and len(given) > 0,
            f"The data is a {type(given).__name__}, or is empty. Give a map-style Dataset, a "
            "DataLoader, a DataFrame, or a pair (inputs, labels) of arrays.",
        )
        return cls(given, None if collate is data.default_collate else collate, unlabelled)

    def first(self, seed: int = 0) -> tuple[Inputs, list[np.ndarray]]:
        """The first few items, as they are under this seed."""
        with seeded(seed):
            return self.read(torch.arange(min(64, len(self))))

    def is_repeatable(self) -> bool:
        return are_equal(self.first(0)[0], self.first(1)[0])

    def inputs(self, positions: Tensor) -> Inputs:
        return self.read(positions)[0]

    def identity(self, positions: Tensor) -> Inputs:
        return self.inputs(positions) if self.lengths is None else self._hashes[positions]

    def read(self, positions: Tensor) -> tuple[Inputs, list[np.ndarray]]:
        items = [self.dataset[position] for position in positions.tolist()]
        if self.collate:
            try:
                batch = self.collate(items)
            except Exception as error:  # The user's own code, so anything can be raised.
                raise PBPriorError(f"collate_fn fails on these items ({error!r}).") from error
            inputs, stacked = self._parts(batch)
            labels = list(np.atleast_1d(stacked))
        else:
            parts, labels = map(list, zip(*map(self._parts, items), strict=True))
            try:
                inputs = data.default_collate(parts)
            except (RuntimeError, TypeError, KeyError) as error:
                raise _uneven(error) from error
            inputs = tuple(inputs) if isinstance(inputs, list) else inputs
        require_finite(inputs, positions)
        return inputs, labels

    def survey(self) -> np.ndarray:
        """Padding depends on the batch, so each example is hashed on its own. Returns labels."""
        hashes, lengths, labels = [], [], []
        for position in torch.arange(len(self)).split(1):
            inputs, found = self.read(position)
            content = b"".join(tensor.numpy().tobytes() for tensor in tensors(inputs))
            hashes.append(list(hashlib.sha256(content).digest()))
            lengths.append(len(content))
            labels += found
        self._hashes, self.lengths = torch.tensor(hashes, dtype=torch.uint8), torch.tensor(lengths)
        self._require_faithful_batches(labels)
        return _stacked(labels)

    def _require_faithful_batches(self, labels: list[np.ndarray]) -> None:
        """`labels` are those that `collate_fn` gave for each item on its own."""
        some = torch.arange(min(64, len(self)))
        inputs, together = self.read(some)
        require(
            {len(tensor) for tensor in tensors(inputs)} == {len(some)}
            and (not self.labelled or np.array_equal(together, labels[: len(some)])),
            "collate_fn must return one row for each item, in the order of the items. Pad with "
            "batch_first=True, and do not sort or flatten the batch.",
        )
        items = [self.dataset[position] for position in some.tolist()]
        if self.labelled and self.form.spread and all(isinstance(i, tuple | list) for i in items):
            written = [_as_label(item[-1]).tolist() for item in items]
            require(
                np.array(together).tolist() == written
                or all(tensor.tolist() != written for tensor in tensors(inputs)),
                "collate_fn must return the labels last, as in (inputs, lengths, labels).",
            )

    def _parts(self, item: Any) -> tuple[Inputs, np.ndarray]:
        """The inputs and the label of one item, or of a collated batch."""
        key = label_key(item) if isinstance(item, Mapping) else None
        inputs: Inputs
        if key:
            inputs, label = {name: value for name, value in item.items() if name != key}, item[key]
        elif isinstance(item, tuple | list) and len(item) == self._unlabelled_parts:
            inputs, label = tuple(item), 0
        elif isinstance(item, tuple | list) and len(item) >= 2:
            inputs, label = (item[0] if len(item) == 2 else tuple(item[:-1])), item[-1]
        else:
            require(
                not self.labelled,
                "Each item of the Dataset must be (input, label), or a dict with one of the keys "
                f"{', '.join(LABEL_KEYS)}.",
            )
            inputs, label = (item[0] if isinstance(item, tuple | list) else item), 0
        require(
            not isinstance(inputs, PackedSequence),
            "collate_fn returns a PackedSequence. Return the padded batch and its lengths, and "
            "pack them in forward.",
        )
        self.form = Form(key, spread=isinstance(item, tuple | list) and len(item) > 2)
        return as_inputs(self._without_texts(inputs)), _as_label(label)

    def _without_texts(self, inputs: Any) -> Any:
        """Tokenised items often still hold their text."""
        if not isinstance(inputs, Mapping):
            return inputs
        texts = {name for name, value in inputs.items() if _is_text(value)}
        if len(texts) == len(inputs):
            return inputs
        for name in sorted(texts - self._texts):
            note(f"The items' {name!r} is text. The network is trained and certified without it.")
        self._texts |= texts
        return {name: value for name, value in inputs.items() if name not in texts}


def _as_label(given: Any) -> np.ndarray:
    return np.asarray(given.detach().cpu() if isinstance(given, Tensor) else given)


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, str)


def are_equal(first: Inputs, second: Inputs) -> bool:
    return all(torch.equal(*pair) for pair in zip(tensors(first), tensors(second), strict=True))


def loaders_of(given: Any, test: Any) -> tuple[Any, Any, Any, int | None]:
    """The training, test and validation data, and the batch size. Other data passes through.

    Of a LightningDataModule only the loaders are kept, since it holds the bound set too.
    """
    # The packages lightning and pytorch_lightning each have their own class.
    base = next((c for c in type(given).__mro__[::-1] if c.__name__ == "LightningDataModule"), None)
    if base is None:
        return given, test, None, None

    def defines(hook: str) -> bool:
        return getattr(getattr(given, hook), "__func__", None) is not getattr(base, hook)

    require_no_transfer_hooks(given)
    has_test = test is None and defines("test_dataloader")
    try:
        with seeded(0):  # So that a random_split is the same on every rank, and on resuming.
            given.prepare_data()
            for stage in ("fit", "test") if has_test else ("fit",):
                given.setup(stage)
            train = given.train_dataloader()
            test = given.test_dataloader() if has_test else test
    except Exception as error:  # The user's own code, so anything can be raised.
        raise PBPriorError(f"Your {type(given).__name__} fails: {error!r}. Mend it.") from error
    train, validation = _only(train, "train"), None
    with suppress(Exception), seeded(0):  # A run can do without it.
        validation = _only(given.val_dataloader(), "val")
    return train, _only(test, "test") if has_test else test, validation, train.batch_size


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
