"""From labels as people write them to class numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from unicodedata import normalize

import torch
from torch import Tensor

from pbprior.base.caveats import caveat
from pbprior.errors import require

MOST_CLASSES = 10_000
DECLARED_BY_THE_DATA = "the list of classes is known in advance, as the one that the data shows."

_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")


def classes_of(labels: Sequence[str], what: str) -> tuple[str, ...]:
    """The distinct labels, sorted, so that their order in the data leaves no trace."""
    counts = Counter(labels)
    examples = ", ".join(list(counts)[:4])
    require(
        len(counts) > 1,
        f"{what} has a single class ({examples}), so there is nothing to classify. "
        "Check that it is the label.",
    )
    numeric = all(_NUMBER.fullmatch(label) for label in counts)
    whole = numeric and all(label.lstrip("-").isdigit() for label in counts)
    sparse = len(counts) > 20 and len(counts) > len(labels) / 5
    require(
        not (numeric and (sparse or len(counts) > (1000 if whole else 10))),
        f"{what} looks continuous: it has {len(counts):,} different numbers, such as {examples}. "
        "pbprior certifies classifiers. Group the values into a few named classes.",
    )
    require(
        not sparse and len(counts) <= MOST_CLASSES,
        f"{what} has {len(counts):,} different values in {len(labels):,} examples, such as "
        f"{examples}. That is too many classes to learn. Check that it is the label.",
    )
    _require_one_spelling(counts, what)
    if once := [label for label, count in counts.items() if count == 1]:
        message = f"{what} has classes with one example, which may be typos: {once[:5]}."
        caveat(message)
    return tuple(sorted(counts, key=int) if whole else sorted(counts))


def _require_one_spelling(labels: Iterable[str], what: str) -> None:
    """Short labels are exempt, since a and A, or Aa and AA, are often real classes."""
    spellings: dict[str, str] = {}
    for label in (label for label in labels if len(label) > 2):
        other = spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
        require(
            other == label,
            f"{what} has both {other!r} and {label!r}. Spell a class one way, or give different "
            "classes clearly different names.",
        )


def numbered(labels: Sequence[str], classes: Sequence[str], what: str) -> Tensor:
    numbers = {name: number for number, name in enumerate(classes)}
    unknown = sorted(set(labels) - set(numbers))
    require(
        not unknown,
        f"{what} has classes that the training data lacks: {', '.join(unknown[:5])}. "
        "Use two parts of one data set.",
    )
    return torch.tensor([numbers[label] for label in labels], dtype=torch.long)
