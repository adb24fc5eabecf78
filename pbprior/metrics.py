"""torchmetrics Metrics. `RiskBound` gives any LightningModule a certified test error."""

import math
import traceback
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor, distributed
from torchmetrics import Metric

from pbprior.base.errors import PBPriorError, require
from pbprior.bounds.claims import in_units
from pbprior.bounds.ledger import look_delta
from pbprior.bounds.rates import INVALID
from pbprior.bounds.risks import ERROR_RISK, Risk, RiskSettings
from pbprior.bounds.tally import Tally

__all__ = ["RiskBound"]

_PADDING = -100  # The label that torch's losses ignore.
_NO_CHANCE = 40  # A coincidence of so many bits is taken for a repeat.


def float32_above(value: float) -> Tensor:
    """Lightning logs in float32, which must not round a bound down."""
    rounded = torch.tensor(value, dtype=torch.float32)
    return rounded if rounded.item() >= value else rounded.nextafter(rounded + 1)


class Totals(Metric):
    """Exact sums of whole numbers, over batches and ranks."""

    full_state_update = False
    sums: Tensor

    def __init__(self, size: int, across_ranks: bool) -> None:
        super().__init__(sync_on_compute=across_ranks)
        self.add_state("sums", torch.zeros(size, dtype=torch.long), dist_reduce_fx="sum")
        self.update(self.sums)  # A rank may get no batch, which torchmetrics would warn of.

    def update(self, counts: Tensor) -> None:
        self.sums = self.sums + counts

    def compute(self) -> Tensor:
        return self.sums


def _is_within(module: str, function: str) -> bool:
    """Lightning and torchmetrics give a metric no other sign of who calls it."""
    return any(
        frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(module)
        for frame, _ in traceback.walk_stack(None)
    )


def _is_sanity_check() -> bool:
    return _is_within(".trainer.trainer", "_run_sanity_check")


def _is_training_step() -> bool:
    return _is_within(".strategies.strategy", "training_step")


class _Taken(dict[str, int]):
    """How many bounds have been taken: "looks" by `compute`, and "batches" by `forward`.

    A MetricTracker copies its metric for each epoch. Those copies share the counts.
    """

    def __deepcopy__(self, memo: Any) -> "_Taken":
        return self if _is_within(".wrappers.tracker", "increment") else _Taken(self)


class _Look(NamedTuple):
    examples: int
    delta: float


class RiskBound(Metric):
    """With probability 1 − `delta`, every bound that `compute` returns holds for new examples.

    It is the exact bound, which for a loss of 0 or 1 is Clopper and Pearson's.
    It needs what `assumptions` lists.

    Args:
        delta: The probability that any of the bounds is false.
        looks: How many bounds you will compute, such as one for each epoch. They share `delta`,
            so you may keep the best. With 1, a second is refused. With more, those beyond it share
            a billionth of `delta`.
        risk: As in `certify`. By default the error. Costs are by class number, and an absolute
            error needs its limit. With costs too, a row of scores answers with its highest.
        threshold: A single score above it answers 1. With None it is 0 if a score is negative,
            and 0.5 if all lie in [0, 1] and some above 0.5.
    """

    assumptions = (
        "The examples are independent, and new ones come from the same distribution.",
        "They played no part in training or choosing the model, beyond this metric's own looks.",
        "Each is given once, apart from a distributed sampler's padding, and is not augmented.",
    )
    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0

    losses: Tensor
    """How often each level of the loss occurs. Until all single scores are seen, they could be
    probabilities or logits, so there is a row for each reading."""
    ranges: Tensor
    """How many single scores lie below 0, above 0.5, and above 1. That decides the reading."""
    counted_for: Tensor
    """A checksum of the risk that `losses` were counted for, in case another metric shares them."""
    _forward_cache: Any

    def __init__(
        self,
        delta: float = 0.05,
        looks: int = 1,
        risk: Any = None,
        threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(0 < delta < 1, f"delta is {delta}. Give a number strictly between 0 and 1.")
        require(1 <= looks < math.inf, f"looks is {looks}. Give a count from 1 up.")
        self.delta = delta
        self.looks = looks
        self.risk = RiskSettings.of(risk).built().unnamed()
        self.threshold = threshold
        arguments = [v for v in vars(self.risk).values() if isinstance(v, int | float | str)]
        self._checksum = zlib.crc32(repr((self.risk.facts, arguments, threshold)).encode())
        self._taken = _Taken(looks=0, batches=0)
        self._is_trained_on = False

        self.add_state("losses", torch.zeros(2, self.risk.levels + 1, dtype=torch.long), "sum")
        self.add_state("ranges", torch.zeros(3, dtype=torch.long), "sum")
        self.add_state("counted_for", torch.tensor(self._checksum), "max")
        # A MetricCollection shares the states of metrics that begin equal. NaN equals nothing.
        self.add_state("unshared", torch.tensor(math.nan), "sum")
        self.reset()

    def reset(self) -> None:
        """Forgets the examples, and not the looks."""
        super().reset()
        self._fed: list[np.ndarray] = []
        self._look: _Look | None = None

    def update(self, preds: Tensor, target: Tensor) -> None:
        """`preds` has a class, a row of class scores, or one logit or probability for each label.

        For a regression it has a number, and for several labels a row of single scores.
        Examples of the class −100 are padding, and are left out. So are those of a training step.
        """
        if _is_training_step():
            return
        if getattr(preds, "requires_grad", False):
            preds.register_hook(lambda _: setattr(self, "_is_trained_on", True))
        preds, labels = _examples(self.risk, preds, target)
        if not len(labels):
            return
        if self._are_single_scores(preds):
            require(
                bool((labels <= 1).all()),
                "One score for each example needs the labels 0 and 1. Give classes as integers.",
            )
            cuts = (0.5, 0) if self.threshold is None else (self.threshold, self.threshold)
            readings = [torch.where(preds.isnan(), INVALID, preds > cut) for cut in cuts]
            levels = [_levels(self.risk, answers, labels) for answers in readings]
            ranges = torch.stack([(preds < 0).sum(), (preds > 0.5).sum(), (preds > 1).sum()])
        else:
            same = _levels(self.risk, _answers(self.risk, preds, len(labels)), labels)
            levels = [same, same]
            ranges = torch.zeros(3, dtype=torch.long)
        counts = torch.stack([each.bincount(minlength=self.risk.levels + 1) for each in levels])
        # Not in place, which a state that was made in inference mode forbids.
        self.losses = self.losses + counts.to(self.device)
        self.ranges = self.ranges + ranges.to(self.device)
        self._fed.append(np.stack([_keys(labels), _keys(levels[-1]), _keys(preds)]))

    def _are_single_scores(self, preds: Tensor) -> bool:
        """Whether each is one score for a yes-or-no label."""
        risk = self.risk
        if risk.labels == "number" or risk.kind == "top_k":
            return False
        if risk.labels == "class" and preds.dim() == 2:
            return False
        return preds.is_floating_point() or self.threshold is not None

    def forward(self, preds: Tensor, target: Tensor) -> Tensor:
        """Updates, and bounds the risk from this batch alone.

        The batches are counted like looks, and share a `delta` of their own. Once that is spent,
        the result is the largest loss.
        """
        losses, ranges = self.losses, self.ranges
        self.update(preds, target)
        counts = _reading(self.losses - losses, self.ranges - ranges)
        is_idle = counts is None or not counts.any() or self._is_trained_on or _is_sanity_check()
        delta = 0.0 if is_idle else self._spend("batches")
        self._forward_cache = self._bound(counts, delta)
        return self._forward_cache

    def compute(self) -> Tensor:
        """Takes one look, however often it is called before `reset`.

        Lightning's sanity check takes none, and gets the largest loss.
        """
        examples = int(self.losses[0].sum())
        if not examples or _is_sanity_check():
            self._look = _Look(examples, delta=0.0) if examples else None
            return self._bound(None, delta=0.0)
        require(
            not self._is_trained_on,
            "A gradient was taken through predictions that RiskBound was given, so the model may "
            "have trained on those examples. Give a new RiskBound only held-out ones.",
        )
        require(
            int(self.counted_for) == self._checksum,
            "RiskBound holds the counts of another risk. Leave it out of compute_groups.",
        )
        counts = _reading(self.losses, self.ranges)
        require(
            counts is not None,
            "These single scores may be logits or probabilities, which give other answers. Give "
            "RiskBound threshold=0 for logits, or threshold=0.5 for probabilities.",
        )
        if self._look is None:
            self._look = self._new_look(examples)
        require(
            self._look.examples == examples,
            "RiskBound was updated after compute(), and cannot tell whether those examples are "
            "new. Call reset() after each compute(), and give looks the number of bounds. "
            "In Lightning, give each loader a RiskBound of its own.",
        )
        require(
            self._look.delta > 0,
            "RiskBound has spent all of delta on its one look. To compute N bounds, such as one "
            "for each epoch, give looks=N. A learning-rate finder may validate too.",
        )
        return self._bound(counts, self._look.delta)

    def _new_look(self, examples: int) -> _Look:
        require(
            not _is_fed_again(self._fed),
            "RiskBound was given the same examples more than once, and would count them as "
            "new. Call reset() before each pass over them.",
        )
        delta = self._spend("looks")
        if 1 < self.looks < self._taken["looks"] <= self.looks + 1:
            warnings.warn(
                f"RiskBound has used its {self.looks} looks. Further bounds hold too, and are "
                "much looser. Raise looks to tighten them.",
                stacklevel=1,
            )
        return _Look(examples, delta)

    def _spend(self, on: str) -> float:
        self._taken[on] += 1
        return look_delta(self.delta, looks=self.looks, number=self._taken[on])

    def _bound(self, counts: np.ndarray | None, delta: float) -> Tensor:
        """In the label's units. With no counts or no δ, it is the largest loss."""
        share = 1.0
        if counts is not None and delta:
            # On W ranks, a sampler pads with at most W − 1 repeats. Drop as many lowest losses.
            repeats = distributed.get_world_size() - 1 if distributed.is_initialized() else 0
            kept = np.diff((counts.cumsum() - repeats).clip(0), prepend=0)
            share = Tally.of_levels(kept).upper(delta)
        bound = in_units(share, self.risk.limit)["at_most"]
        if self.device.type == "mps":  # MPS has no float64.
            return float32_above(bound).to(self.device)
        return torch.tensor(bound, dtype=torch.float64, device=self.device)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draws the bound, or the bounds in `val`. Returns the figure and its axes."""
        return self._plot(val, ax)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Any = "") -> Any:
        """Follows a change of device. One of dtype would round the counts and the bound."""

        def moved(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        self._computed = self._forward_cache = None
        return super()._apply(moved, exclude_state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Checkpoints keep the looks as metadata, so that a model gains no key."""
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["taken"] = dict(self._taken)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *more: Any, **named: Any
    ) -> None:
        """Going back to an earlier checkpoint gives no look back."""
        for on, count in local_metadata.get("taken", {}).items():
            self._taken[on] = max(self._taken[on], count)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *more, **named)

    def extra_repr(self) -> str:
        return "\n".join(
            [f"delta={self.delta}, looks={self.looks}. It assumes:", *self.assumptions]
        )


# From what `update` is given to each example's loss


def _examples(risk: Risk, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The predictions and the labels on the CPU, checked, and without padding."""
    preds = torch.as_tensor(preds).detach().cpu()
    labels = torch.as_tensor(target).detach().cpu().double()
    shapes = f"{tuple(preds.shape)} and {tuple(labels.shape)}"
    if risk.labels != "flags":  # A column of single values is no row of several.
        preds, labels = (t.squeeze(1) if t.dim() == 2 else t for t in (preds, labels))
    require(
        1 <= preds.dim() <= 2
        and labels.shape == (preds.shape[:1] if risk.labels == "class" else preds.shape)
        and (risk.labels == "flags" or labels.dim() == 1),
        f"The predictions and the labels have the shapes {shapes}. Give one of each for an "
        "example, and a class as its number. An example's pixels or labels are not trials.",
    )
    require(bool(labels.isfinite().all()), "A label is NaN or infinite. Give each a number.")
    if risk.labels == "flags":
        _require_classes(labels, classes=2)
    elif risk.labels == "class":
        is_example = labels != _PADDING
        preds, labels = preds[is_example], labels[is_example]
        classes = len(risk.classes) or math.inf
        if _are_class_scores(risk, preds):
            classes = min(classes, preds.shape[1])
        _require_classes(labels, classes)
    return preds, labels


def _require_classes(labels: Tensor, classes: float) -> None:
    strays = labels[(labels != labels.round()) | (labels < 0) | (labels >= classes)]
    if len(strays):
        highest = f" to {classes - 1}" if classes < math.inf else ""
        raise PBPriorError(
            f"The label {strays[0].item():g} is not a class. Give whole numbers from 0{highest}, "
            "with no smoothing or mixing, and leave out the examples that have no label."
        )


def _are_class_scores(risk: Risk, preds: Tensor) -> bool:
    """For top_k, a row of whole numbers lists the classes instead."""
    is_listing = risk.kind == "top_k" and not preds.is_floating_point()
    return risk.labels == "class" and preds.dim() == 2 and not is_listing


def _answers(risk: Risk, preds: Tensor, examples: int) -> Tensor:
    """A row of class scores answers with its highest, or for top_k with its k highest."""
    if risk.kind != "top_k":
        return ERROR_RISK.predict(preds.double()) if _are_class_scores(risk, preds) else preds
    answers = risk.predict(preds) if _are_class_scores(risk, preds) else preds
    require(
        answers.numel() == examples * risk.parameters()["k"] and not answers.is_floating_point(),
        "Give a row of class scores for each example, or a row of its top k classes.",
    )
    return answers


def _levels(risk: Risk, answers: Tensor, labels: Tensor) -> Tensor:
    """Each example's loss, rounded up to a whole number of the risk's levels."""
    dtype = torch.long if risk.labels == "class" else torch.float64
    losses = risk.scaled_losses(answers.to(dtype).numpy(), labels.to(dtype).numpy())
    return torch.from_numpy(losses * risk.levels).ceil().long()


def _reading(losses: Tensor, ranges: Tensor) -> np.ndarray | None:
    """The row of `losses` that fits the range of the single scores, or None if that is unclear."""
    as_probabilities, as_logits = losses.cpu()
    below_0, above_half, above_1 = ranges.tolist()
    if below_0 or as_logits.equal(as_probabilities):
        return as_logits.numpy()
    return as_probabilities.numpy() if above_half and not above_1 else None


# Examples that are fed more than once


def _keys(rows: Tensor) -> np.ndarray:
    """One number for each row. Equal rows get equal ones."""
    values = rows.reshape(len(rows), -1).double().nan_to_num(0, 0, 0).numpy()
    return (values * np.sqrt(np.arange(values.shape[1]) + math.pi)).sum(1)


def _is_fed_again(batches: list[np.ndarray]) -> bool:
    """Whether a run of labels or losses recurs, or each of many scores comes r > 1 times.

    Each batch has three rows: the `_keys` of its labels, of its losses and of its scores.
    """
    if not batches:
        return False
    labels, losses, scores = np.concatenate(batches, axis=1)
    times = np.unique(scores, return_counts=True)[1]
    are_many = len(times) > max(_NO_CHANCE, 2 * len(np.unique(labels)))
    return _recurs(labels) or _recurs(losses) or (are_many and np.gcd.reduce(times) > 1)


def _recurs(values: np.ndarray) -> bool:
    """Whether the values have a period that is too irregular for chance."""
    stream = values.tobytes()
    offset = stream.find(stream[: len(stream) // 2], 1)  # Where the first half comes again.
    period = values[: max(offset, 0) // values.itemsize]
    sizes = np.unique(period, return_counts=True)[1]
    # The log of the number of orders that the period's values could have.
    bits = (gammaln(len(period) + 1) - gammaln(sizes + 1).sum()) / math.log(2)
    in_turn = (period > np.roll(period, -1)).sum() <= 1  # Some files list the classes in turn.
    return bits > _NO_CHANCE and not in_turn
