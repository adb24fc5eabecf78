"""Recognising training inputs in other data, without keeping them."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import require
from pbprior.base.tensors import Inputs, tensors
from pbprior.certificate.records import UnlabelledFacts
from pbprior.data.examples import Examples

Fingerprints = dict[str, Tensor]
"""`exact` has a 64-bit hash of each input. Rows of floats also get `coarse`, rounded to `step`."""


def fingerprints_of(examples: Examples) -> Fingerprints:
    found = {"exact": _hashes(examples.identity, len(examples))}
    first = examples.inputs(torch.arange(min(len(examples), 100)))
    is_table = isinstance(first, Tensor) and first.dim() == 2 and examples.lengths is None
    if is_table and first.is_floating_point():
        # Saving a table again changes its last digits.
        found["step"] = (first.std(0).median() / 16).clamp(min=1e-6)
        found["coarse"] = _coarse(examples, found["step"])
    return found


def repeated_share(hashes: Tensor) -> float:
    _, counts = hashes.unique(return_counts=True)
    return 1 - int((counts == 1).sum()) / len(hashes)


def require_fresh(unlabelled: Examples, seen: Fingerprints, name: str) -> UnlabelledFacts:
    """Count the inputs that also occur in S, and refuse a set that is plainly not new.

    Such inputs stay in the sample, because dropping them would bias it.
    """
    exact = _hashes(unlabelled.identity, len(unlabelled))
    overlap = _require_no_copy(exact, seen["exact"], name)
    if "coarse" in seen:
        _require_no_copy(_coarse(unlabelled, seen["step"]), seen["coarse"], name)
    # Repeats grow with the size of a sample, so the expected share is scaled up.
    m = len(seen["exact"])
    expected = max(repeated_share(seen["exact"]), 1 / m) * max(1.0, len(exact) / m)
    require(
        repeated_share(exact) <= 0.25 + 2 * expected,
        f"Many of the inputs in {name} are repeats of each other, far more than in the training "
        "data, so they are not independent trials. Give each collected input once.",
    )
    return {"name": name, "inputs": len(exact), "also_in_training_data": overlap}


def _require_no_copy(new: Tensor, old: Tensor, name: str) -> int:
    """New inputs fall in S about as often as an example of S occurs elsewhere in it."""
    overlap = int(np.isin(new.numpy(), old.numpy()).sum())
    natural = repeated_share(old)
    noise = math.sqrt(natural * (1 - natural) * (1 / len(old) + 1 / len(new)))
    identical = torch.equal(new.sort().values, old.sort().values)
    require(
        not identical and overlap / len(new) <= natural + 0.1 * (1 - natural) + 4 * noise,
        f"{overlap:,} of the {len(new):,} inputs in {name} also occur in the training data, so "
        "they are a copy and not a new sample. Give inputs that shaped neither network.",
    )
    return overlap


def _coarse(examples: Examples, step: Tensor) -> Tensor:
    return _hashes(lambda rows: (examples.inputs(rows) / step).round().long(), len(examples))


def _hashes(read: Callable[[Tensor], Inputs], size: int) -> Tensor:
    digests = bytearray()
    for positions in torch.arange(size).split(500):
        for parts in zip(*(tensor.numpy() for tensor in tensors(read(positions))), strict=True):
            digests += hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()[:8]
    return torch.frombuffer(digests, dtype=torch.int64)
