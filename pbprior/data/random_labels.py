"""The control of Dziugaite and Roy (2017): labels that no classifier can predict."""

from dataclasses import replace

import torch

from pbprior.base.errors import require
from pbprior.base.seeds import derive
from pbprior.data.examples import Source, Subset

_RECORDED = (
    "the labels are not the data's. As a control, each was replaced by a class that was drawn "
    "uniformly, so the guarantee is about such labels."
)


def with_random_labels(source: Source, seed: int) -> Source:
    require(
        not source.train.labels.is_floating_point(),
        "data.random_labels is for labels that are classes. Leave it out.",
    )
    generator = torch.Generator().manual_seed(derive(seed, "random labels"))
    parts = {}
    for name, examples in (("train", source.train), ("test", source.test)):
        if examples is not None:  # A view, so that the caller's own examples keep their labels.
            parts[name] = part = Subset(examples, torch.arange(len(examples)))
            part.labels = torch.randint(len(source.classes), (len(part),), generator=generator)
    return replace(
        source,
        name=f"{source.name} with random labels",
        train=parts["train"],
        test=parts.get("test"),
        assumptions=(*source.assumptions, _RECORDED),
    )
