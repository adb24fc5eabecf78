"""From labels as people write them to class numbers."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from pbprior.base.caveats import caveat
from pbprior.errors import PBPriorError, require

MOST_CLASSES = 10_000
DECLARED_BY_THE_DATA = "the list of classes is known in advance, as the one that the data shows."

_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")


def classes_of(
    labels: Sequence[str] | Counter[str], what: str, case_sensitive: bool = False
) -> tuple[str, ...]:
    """The distinct labels, sorted, so that their order in the data leaves no trace."""
    counts = Counter(labels)
    examples = ", ".join(list(counts)[:4])
    require(
        len(counts) > 1,
        f"{what} has a single class ({examples}), so there is nothing to classify. "
        "Check that it is the label.",
    )
    _require_single_label(counts, what)
    numeric = all(_NUMBER.fullmatch(label) for label in counts)
    whole = numeric and all(label.lstrip("-").isdigit() for label in counts)
    sparse = len(counts) > 20 and len(counts) > counts.total() / 5
    require(
        not (numeric and (sparse or len(counts) > (1000 if whole else 10))),
        f"{what} looks continuous: it has {len(counts):,} different numbers, such as {examples}. "
        "That is regression, and pbprior certifies classifiers. Group the values into a few named "
        "classes.",
    )
    require(
        not sparse and len(counts) <= MOST_CLASSES,
        f"{what} has {len(counts):,} different values in {counts.total():,} examples, such as "
        f"{examples}. That is too many classes to learn. Check that it is the label.",
    )
    if not case_sensitive:
        _require_one_spelling(counts, what)
    if once := [label for label, count in counts.items() if count == 1]:
        message = f"{what} has classes with one example, which may be typos: {once[:5]}."
        caveat(message)
    return tuple(sorted(counts, key=int) if whole else sorted(counts))


def coded(values: Any, what: str) -> tuple[np.ndarray, list[str]]:
    """Each example's number in a list of names. 1, 1.0 and True are one name."""
    import pandas as pd  # Slow to import.

    try:
        array = np.asarray(values)
        require_one_each(array, what)
        codes, distinct = pd.factorize(array.reshape(-1), use_na_sentinel=False)
    except (TypeError, ValueError) as error:
        raise error if isinstance(error, PBPriorError) else _multi_label(what) from None
    names = [name_of(value) for value in distinct.tolist()]
    missing = np.flatnonzero(np.isin(codes, [n for n, name in enumerate(names) if not name]))
    require(
        len(missing) == 0,
        f"{what} is missing for {len(missing):,} examples, first for example "
        f"{missing[:1].tolist()}, counted from 0. Fill in those values.",
    )
    merged, names = pd.factorize(np.array(names, dtype=object))
    return merged[codes], list(names)


def name_of(value: Any) -> str:
    """Empty for a missing value."""
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if value is None or str(value).strip() in ("", "nan", "<NA>"):
        return ""
    return str(int(value)) if isinstance(value, int | float) and value % 1 == 0 else str(value)


def require_one_each(labels: np.ndarray, what: str) -> None:
    if (
        labels.ndim == 2
        and labels.dtype.kind in "biuf"
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(1) > 1).any()
    ):
        raise _multi_label(what)
    require(
        labels.ndim > 0 and labels.size == len(labels),
        f"{what} has the shape {labels.shape}. Give one class for each example.",
    )


def _multi_label(what: str) -> PBPriorError:
    return PBPriorError(
        f"{what} gives some examples several classes. That is multi-label classification, and "
        "pbprior certifies one class for each example. Certify each label as a yes-or-no task."
    )


def _require_single_label(labels: Collection[str], what: str) -> None:
    def parts(label: str) -> set[str]:
        return {part.strip("[]{}()'\" ") for part in re.split(r"[;|,]", label)}

    alone = {part for label in labels if len(parts(label)) == 1 for part in parts(label)}
    if any(len(parts(x)) > 1 and parts(x) <= alone and not _NUMBER.fullmatch(x) for x in labels):
        raise _multi_label(what)


def _require_one_spelling(labels: Iterable[str], what: str) -> None:
    """Short labels are exempt, since a and A, or Aa and AA, are often real classes."""
    spellings: dict[str, str] = {}
    for label in (label for label in labels if len(label) > 2):
        other = spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
        require(
            other == label,
            f"{what} has both {other!r} and {label!r}. Spell a class one way. If they are "
            "two classes, add --data.case_sensitive true.",
        )


def numbered(labels: Sequence[str], classes: Sequence[str], what: str) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    unknown = sorted(set(labels) - set(numbers))
    require(
        not unknown,
        f"{what} has classes that the training data lacks: {', '.join(unknown[:5])}. "
        "Use two parts of one data set.",
    )
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))
