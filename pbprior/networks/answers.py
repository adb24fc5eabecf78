"""One network's answers. It stands apart from `counting`, since torchmetrics is slow to import."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pbprior.base.devices import full_precision
from pbprior.base.progress import tracking
from pbprior.base.ranks import SOLO, Ranks
from pbprior.bounds.risks import ERROR_RISK, Risk
from pbprior.bounds.rules import Score
from pbprior.data.examples import Examples
from pbprior.networks import forward


def read_outputs(
    network: nn.Module,
    examples: Examples,
    read: Callable[[Tensor], Sequence[Tensor]],
    title: str | None = None,
    ranks: Ranks = SOLO,
    batch_size: int = 500,
) -> list[np.ndarray]:
    """What `read` makes of each batch's logits, for all the examples in order."""
    device = next((p.device for p in network.parameters()), torch.device("cpu"))
    share, done = ranks.share(len(examples)), 0
    size = len(range(len(examples))[share])
    found: list[Tensor] = []
    network.eval()
    with full_precision(device), tracking(title or "", len(examples), bool(title)) as advance:
        for batch in examples.in_order(batch_size, share):
            parts = read(forward.logits(network, batch.to(device).inputs))
            # Allocated once, since a small result kept from each batch would fragment the heap.
            found = found or [p.new_empty(size, *p.shape[1:], device="cpu") for p in parts]
            for whole, part in zip(found, parts, strict=True):
                whole[done : done + len(part)] = part
            done += len(batch.labels)
            advance(len(batch.labels))
    columns = zip(*filter(None, ranks.gather(found)), strict=True)
    joined = (torch.cat(parts) for parts in columns)
    return [(part.double() if part.is_floating_point() else part).numpy() for part in joined]


def scored_answers(
    network: nn.Module,
    examples: Examples,
    positive: int | None = None,
    score: Score = "log_odds",
    **options: Any,
) -> list[np.ndarray]:
    """The answers, and the log-odds of the `positive` class, or else of each answer."""

    def read(logits: Tensor) -> Sequence[Tensor]:
        odds = forward.log_odds(logits, positive, network, as_outputs=score == "outputs")
        return ERROR_RISK.predict(logits), odds

    return read_outputs(network, examples, read, **options)


def covering_answers(
    network: nn.Module, examples: Examples, risk: Risk, **options: Any
) -> list[np.ndarray]:
    """The predictions, and the relative widths of intervals or the log-probabilities for sets."""

    def read(logits: Tensor) -> Sequence[Tensor]:
        if risk.labels == "number":
            return risk.predict(logits), risk.head.widths(logits)
        logs = forward.log_probabilities(logits, network)
        return risk.predict(logits), logs[:, : len(risk.classes)]

    return read_outputs(network, examples, read, **options)
