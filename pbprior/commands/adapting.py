"""Adapts a user's model and data to each other, where there is only one way to do so."""

import copy
import glob
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from pbprior.base.errors import PBPriorError
from pbprior.base.generators import seeded
from pbprior.bounds.risks import Risk
from pbprior.bounds.rules import Target
from pbprior.data.examples import Examples, conform
from pbprior.data.module import SplitDataModule
from pbprior.networks.checks.probes import input_forms, outputs, probe
from pbprior.networks.preparation import prepared
from pbprior.settings import LAST_LAYER
from pbprior.training.head import last_layer


def adapted(
    model: nn.Module, data: SplitDataModule, ks: Sequence[float], seed: int, risk: Risk
) -> tuple[nn.Module, SplitDataModule]:
    """If no form of the inputs runs, model and data stay as they are, and the checks say why."""
    inputs, networks = probe(data.permitted(ks), 2), []
    for spec in input_forms(data.input_spec, model):
        with seeded(seed):
            networks.append(prepared(model, spec, risk.facts))
            try:
                width = outputs(copy.deepcopy(networks[-1]).eval(), conform(inputs, spec)).size(1)
            except Exception:  # The user's own code, so anything can be raised.
                continue
        return networks[-1], data.conformed_to(spec, _classes(data, width))
    return networks[0], data


def _classes(data: SplitDataModule, outputs: int) -> list[str]:
    """The labels 1, 2 and 3 are class numbers, unless the model has only three outputs."""
    classes = data.loaded.classes
    if data.reading.labels != "class":
        return list(classes)
    present = [classes[number] for number in data.loaded.train.labels.unique().tolist()]
    return present if len(present) <= outputs < len(classes) else list(classes)


def name_positive(target: Target, data: SplitDataModule) -> None:
    """Where a Dataset names its classes, the target may give the label's number."""
    names = data.loaded.preprocessing.get("class_names", ())
    if target.positive is not None and target.positive not in names:
        with suppress(PBPriorError):  # A later check reports an unknown class.
            number = target.positive_among([str(number) for number in range(len(names))])
            target.positive = names[number]


def with_last_layer(patterns: list[str] | None, network: nn.Module, examples: Examples) -> Any:
    """Replaces the pattern "last layer" by the last module to run that has trainable weights."""
    if LAST_LAYER not in (patterns or ()):
        return patterns
    layer = last_layer(network, examples)
    last = set(map(id, layer.parameters(recurse=False))) if layer is not None else set()
    names = [n for n, p in network.named_parameters() if id(p) in last and p.requires_grad]
    return [p for p in patterns or () if p != LAST_LAYER] + list(map(glob.escape, names))
