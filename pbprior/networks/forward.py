"""The one way in which any network is called, and its output read as class scores.

`logits` serves one batch, and `read_outputs` a whole set of examples. What `prepared` has found out
about a network is kept in a few attributes, its marks, so that copies of it are read alike.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from pbprior.base.devices import PLACED, Placing, full_precision
from pbprior.base.errors import PBPriorError
from pbprior.base.progress import tracking
from pbprior.base.ranks import SOLO, Ranks
from pbprior.base.tensors import Inputs, count, tensors
from pbprior.bounds.risks import ERROR_RISK, Risk
from pbprior.bounds.rules import Score
from pbprior.data.examples import Examples

Weights = Mapping[str, Tensor] | None

ENDING = "_pbprior_ending"
"""The attribute that says how a network's output is read, unless it is logits.

Sigmoid and Softmax are a classifier's last operation. For any other risk than the error, the marks
are Probabilities after a Softmax, Flags after a Sigmoid of several labels, and Number.
"""
UNDONE_ENDING = "_pbprior_undone_ending"
"""The attribute of a converted network, which returns logits, that has its original's ending."""
KEYS = "_pbprior_keys"
"""The attribute that says which key of dict inputs each argument of `forward` gets."""
_SCORE_KEYS = ("logits", "logit", "scores", "out", "output")


def ending_of(network: nn.Module) -> str | None:
    return vars(network).get(ENDING)


def copy_marks(source: nn.Module, target: nn.Module) -> None:
    """Copies the attributes that say how a network is called and read."""
    for mark in (ENDING, UNDONE_ENDING, KEYS, PLACED):
        if mark in vars(source):
            setattr(target, mark, vars(source)[mark])


def device_of(network: nn.Module) -> torch.device:
    return next((parameter.device for parameter in network.parameters()), torch.device("cpu"))


def logits(
    network: nn.Module, inputs: Inputs, weights: Weights = None, fused: bool = False
) -> Tensor:
    """One row of class scores for each example. `weights` stand in for parameters, by name."""
    return as_logits(output(network, inputs, weights, fused), count(inputs), network)


def probabilities(scores: Tensor, network: nn.Module) -> Tensor:
    """Class probabilities. Here and below, `scores` are the result of `logits`."""
    return scores if ending_of(network) == "Softmax" else scores.softmax(1)


def log_probabilities(scores: Tensor, network: nn.Module) -> Tensor:
    return scores.log() if ending_of(network) == "Softmax" else scores.log_softmax(1)


def log_odds(scores: Tensor, positive: int | None, network: nn.Module, as_outputs: bool) -> Tensor:
    """What a rule's threshold applies to: ln(p/(1 − p)), for the positive class or the answer.

    The rules of format 2 took the scores `as_outputs`, even after a Softmax.
    """
    classes = scores.argmax(1)
    if positive is not None:
        classes = torch.full_like(classes, positive)
    if ending_of(network) == "Softmax" and not as_outputs:
        scores = scores.log()
    others = scores.scatter(1, classes[:, None], -math.inf).logsumexp(1)
    return (scores.gather(1, classes[:, None])[:, 0] - others).nan_to_num(-1e30, 1e30, -1e30)


def precise_log_odds(network: nn.Module) -> float:
    """The size of log-odds beyond which float32 keeps few of their digits."""
    ending = ending_of(network) or vars(network).get(UNDONE_ENDING, "")
    return {"Sigmoid": 10.0, "Softmax": 60.0}.get(ending, 1e4)


def output(network: nn.Module, inputs: Inputs, weights: Weights = None, fused: bool = False) -> Any:
    """The network's own result. With `fused`, attention may use torch's fused kernel."""
    args, kwargs = arguments(network, inputs)
    if weights is None and torch.compiler.is_dynamo_compiling():  # It cannot trace the switches.
        return network(*args, **kwargs)
    # The fused attention kernel of eval mode turns a float mask into NaN, and has no vmap rule.
    previous = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(fused)
    placed = PLACED in vars(network) and not fused  # Any torch mode turns the fused kernel off.
    try:
        with Placing(tensors(inputs)[0].device) if placed else nullcontext():
            if weights is None:
                return network(*args, **kwargs)
            return functional_call(network, dict(weights), args, kwargs, tie_weights=False)
    finally:
        torch.backends.mha.set_fastpath_enabled(previous)


def arguments(network: nn.Module, inputs: Inputs) -> tuple[tuple, dict[str, Any]]:
    """A dict is spread over forward's keywords if they fit, and a tuple over its positions."""
    if isinstance(inputs, dict) and KEYS in vars(network):
        return (), {name: inputs[key] for name, key in vars(network)[KEYS].items()}
    if isinstance(inputs, Tensor):
        return (inputs,), {}
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (tuple(inputs), {})
    try:
        inspect.signature(network.forward).bind(*args, **kwargs)
    except TypeError:
        return (inputs,), {}
    return args, kwargs


def scores_in(result: Any) -> Any:
    """The scores in a network's result: a dict's entry, its `logits` or a tuple's first."""
    if isinstance(result, Mapping):
        for key in _SCORE_KEYS:
            if key in result:
                return result[key]
        return next(iter(result.values())) if len(result) == 1 else result
    result = getattr(result, "logits", result)
    return result[0] if isinstance(result, tuple | list) and result else result


def as_logits(result: Any, examples: int, network: nn.Module) -> Tensor:
    """A single logit z becomes (0, z), so that z > 0 means class 1. A number x becomes (x, 0)."""
    scores = scores_in(result)
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        kind = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
        raise PBPriorError(
            f"The output is a {kind}. Return a float tensor of class scores: alone, first in a "
            "tuple, or under the name logits."
        )
    shape = tuple(scores.shape)
    if scores.dim() < 2 and (scores.numel() == examples or examples == 1):
        scores = scores.reshape(examples, -1)
    if scores.dim() > 2 and scores.numel() == examples * max(scores.shape[1:]):
        scores = scores.flatten(1)  # As after global pooling.
    if scores.dim() != 2 or scores.shape[0] != examples:
        raise PBPriorError(
            f"For {examples} examples the output has the shape {shape}. Return one row of class "
            f"scores for each example, ({examples}, classes), or one logit each for two classes."
        )
    ending = ending_of(network)
    if ending in ("Sigmoid", "Flags"):
        scores = scores.float().logit(eps=1e-7)
    elif ending == "Probabilities":
        scores = scores.float().clamp(min=1e-37).log()
    if scores.size(1) > 1:
        return scores
    zeros = torch.zeros_like(scores)
    return torch.cat([scores, zeros] if ending == "Number" else [zeros, scores], dim=1)


def read_outputs(
    network: nn.Module,
    examples: Examples,
    read: Callable[[Tensor], Sequence[Tensor]],
    title: str | None = None,
    ranks: Ranks = SOLO,
    batch_size: int = 500,
) -> list[np.ndarray]:
    """What `read` makes of each batch's logits, for all the examples in order."""
    device = device_of(network)
    share = ranks.share(len(examples))
    size = len(range(len(examples))[share])
    done = 0
    found: list[Tensor] = []
    network.eval()
    with full_precision(device), tracking(title or "", len(examples), bool(title)) as advance:
        for batch in examples.in_order(batch_size, share):
            parts = read(logits(network, batch.to(device).inputs))
            if not found:  # Allocated once, since a part from each batch would fragment the heap.
                found = [part.new_empty(size, *part.shape[1:], device="cpu") for part in parts]
            for whole, part in zip(found, parts, strict=True):
                whole[done : done + len(part)] = part
            done += len(batch.labels)
            advance(len(batch.labels))
    shares = [results for results in ranks.gather(found) if results]  # A share may be empty.
    joined = [torch.cat(parts) for parts in zip(*shares, strict=True)]
    return [(part.double() if part.is_floating_point() else part).numpy() for part in joined]


def scored_answers(
    network: nn.Module,
    examples: Examples,
    positive: int | None = None,
    score: Score = "log_odds",
    **options: Any,
) -> list[np.ndarray]:
    """The answers, and the log-odds of the `positive` class, or else of each answer."""

    def read(scores: Tensor) -> Sequence[Tensor]:
        odds = log_odds(scores, positive, network, as_outputs=score == "outputs")
        return ERROR_RISK.predict(scores), odds

    return read_outputs(network, examples, read, **options)


def covering_answers(
    network: nn.Module, examples: Examples, risk: Risk, **options: Any
) -> list[np.ndarray]:
    """The predictions, and the relative widths of intervals or the log-probabilities for sets."""

    def read(scores: Tensor) -> Sequence[Tensor]:
        if risk.labels == "number":
            return risk.predict(scores), risk.head.widths(scores)
        logs = log_probabilities(scores, network)
        return risk.predict(scores), logs[:, : len(risk.classes)]

    return read_outputs(network, examples, read, **options)
