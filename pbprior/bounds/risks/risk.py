"""What a risk must provide, and what follows from that."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from pbprior.base.errors import PBPriorError, require
from pbprior.base.plugins import class_path, is_outside
from pbprior.bounds.fields import LabelKind, RiskFacts, Summary
from pbprior.bounds.rates import INVALID
from pbprior.bounds.risks.heads import ClassHead, FlagsHead, NumberHead, far_from_the_rest, head_of

_LEVELS = 2**16
_PROBED_LABELS = 64
_PLOTTED_POINTS = 300


class Risk(ABC):
    """A loss of one example, between 0 and `limit`. A certificate bounds its mean.

    A subclass defines `loss`, and sets those of these attributes that differ. A network trains
    on the cross-entropy, or for a number on the absolute miss, unless `training_loss` is replaced.

    Attributes:
        labels: What a label is: a "class", a "number", or "flags", which is a row of 0s and 1s.
        limit: The largest loss, in the user's units.
        binary: The loss is 0 or `limit` by its definition, so a count describes it.
        classes: The names of the classes or of the flags. pbprior fills them in.
        unit: Is printed with each amount, as in $ or kg.

    The report words a built-in risk by these:
        title: A noun for its mean.
        words: The promise, after "It". It may name the bound's {value}, the {limit}, the {kind},
            and any of `parameters`.
        amounts: Those of the parameters that are printed with the unit.
        is_share: The mean is printed as a percentage.
    """

    labels: LabelKind = "class"
    limit: float = 1.0
    binary = False
    unit = ""
    classes: Sequence[str] = ()
    head: Any = ClassHead()

    title = "loss"
    words = "has a mean loss of at most {value}, by {kind}"
    amounts: tuple[str, ...] = ()
    is_share = False

    @abstractmethod
    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """One loss for each example. A class is given by its place in `classes`."""

    def training_loss(self, outputs: Any, labels: Any) -> Any:
        """What SGD minimises for a batch of tensors. None stands for the cross-entropy."""
        return self.head.training_loss(outputs, labels)

    def surrogate(self, outputs: Any, labels: Any, temperature: float) -> Any:
        """A smooth stand-in for the batch's mean loss ÷ `limit`, which the posterior minimises."""
        if self.labels == "number":
            return (self.head.spread * self.head.misses(outputs, labels) / self.limit).tanh().mean()
        return self.head.surrogate(outputs, labels, temperature)

    def predict(self, outputs: Any) -> Any:
        return self.head.predict(outputs)

    def parameters(self) -> dict[str, Any]:
        """The arguments that make a built-in risk again, but for the limit, which all risks store.

        Each argument of the constructor is read from the attribute of its name.
        """
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if name != "limit"}

    def allows_limit(self, limit: float) -> bool:
        """Whether a certificate may state this limit for the risk."""
        return limit == self.limit

    def _fit(self, leading: np.ndarray) -> None:  # noqa: B027
        """Fills in what depends on the data. `leading` holds the labels that are set aside."""

    def require_plain(self, labels: np.ndarray) -> None:
        """Refuses labels that belong to no example, such as a total. It must fit nothing."""
        if self.labels == "number" and np.count_nonzero(labels[:-1]) >= 10:
            require(
                abs(labels[:-1].sum() - labels[-1]) > 1e-6 * abs(labels[-1])
                or abs(labels[-1]) <= abs(labels[:-1]).max(),
                f"The last label, {labels[-1]:,.10g}, is the sum of the others. Remove that row of "
                "totals.",
            )

    def with_head(self) -> "Risk":
        """A copy that can train and predict, on labels as they are."""
        risk = copy.deepcopy(self)
        require(
            risk.labels in ("class", "number", "flags"),
            f"A risk's labels is {risk.labels!r}. Give class, number or flags.",
        )
        risk.head = {"class": ClassHead, "number": NumberHead, "flags": FlagsHead}[risk.labels]()
        return risk

    def fitted(self, classes: Sequence[str], leading: np.ndarray, scaled: bool = False) -> "Risk":
        """A copy for this data. With `scaled`, a network's outputs are standardised labels."""
        risk = self.with_head()
        risk.classes = tuple(classes)
        if risk.labels == "number" and len(leading):
            leading = leading[~far_from_the_rest(leading)]
        if scaled and risk.labels == "number":
            risk.head = NumberHead(float(np.median(leading)), float(leading.std()) or 1.0)
        risk._fit(leading)
        require(
            isinstance(risk.limit, Real) and 0 < risk.limit < math.inf,
            f"risk.limit is {risk.limit}. Give the largest loss, as a finite number above 0.",
        )
        return risk

    def unnamed(self) -> "Risk":
        """Fitted with no data: classes are known by their numbers."""
        return self.fitted((), np.empty(0))

    @property
    def kind(self) -> str:
        """A built-in risk's name, or the import path of the user's own."""
        is_ours = type(self).__module__.startswith("pbprior.bounds.risks.")
        return vars(type(self))["name"] if is_ours else class_path(self)

    @property
    def facts(self) -> RiskFacts:
        return {
            "kind": self.kind,
            "labels": self.labels,
            "limit": float(self.limit),
            "binary": bool(self.binary),
            "unit": self.unit,
            "parameters": {} if is_outside(self.kind) else self.parameters(),
            "centre": getattr(self.head, "centre", 0.0),
            "spread": getattr(self.head, "spread", 1.0),
        }

    def restored(self, facts: RiskFacts, classes: Sequence[str]) -> "Risk":
        """Puts back what `fitted` found, from a certificate's facts."""
        self.classes = tuple(classes)
        self.head = head_of(facts)
        self.labels = facts["labels"]
        self.limit = facts["limit"]
        self.unit = facts["unit"]
        return self

    def scaled_losses(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """In [0, 1]. A prediction that is no class, or not finite, has the largest loss."""
        valid = np.ones(len(labels), dtype=bool)
        if self.labels == "number":
            valid = np.isfinite(predictions)
        elif self.labels == "class" and predictions.ndim == 1:
            valid = (predictions > INVALID) & (predictions < (len(self.classes) or math.inf))
        try:
            with np.errstate(all="ignore"):
                found = np.asarray(self.loss(predictions[valid], labels[valid]), dtype=float)
        except Exception as error:  # The user's own code, so anything can be raised.
            raise PBPriorError(f"The loss of {self.kind} fails: {error!r}. Mend it.") from error
        require(
            found.shape == (valid.sum(),),
            f"The loss of {self.kind} has the shape {found.shape}. Return one for each example.",
        )
        allowed = np.isin(found, (0, self.limit)) if self.binary else found >= 0
        outside = found[~(allowed & (found <= self.limit))]
        if len(outside):
            raise PBPriorError(
                f"The risk {self.kind} left its range: it gave the loss {outside[0]:g}, and allows "
                f"{'0 or' if self.binary else '0 to'} {self.limit:g}. No bound exists for an "
                "unbounded loss. Clip it, or raise its limit."
            )
        losses = np.ones(len(labels))
        losses[valid] = found / self.limit
        return losses

    @property
    def levels(self) -> int:
        """Losses are rounded up to so many steps, so that sums of them are exact."""
        return 1 if self.binary else _LEVELS

    def counted(self, outputs: Any, labels: Any) -> Any:
        """Each example's loss in `levels`, as a tensor of whole numbers beside `outputs`."""
        losses = self.scaled_losses(self.predict(outputs).cpu().numpy(), labels.cpu().numpy())
        return outputs.float().new_tensor(np.ceil(losses * self.levels)).long()

    def require_bounded(self, labels: np.ndarray) -> None:
        """Try it on good and on absurd predictions for these labels, together and one by one."""
        labels = labels[:_PROBED_LABELS]
        for predictions in self.head.probes(labels, len(self.classes)):
            together = self.scaled_losses(predictions, labels)
            alone = [self.scaled_losses(predictions[[i]], labels[[i]]) for i in range(len(labels))]
            require(
                np.allclose(together, np.concatenate(alone), rtol=1e-6, atol=1e-9),
                f"The loss of {self.kind} depends on other examples, or changes from call to call. "
                "Make it a function of one prediction and its label.",
            )

    def constants(self, labels: np.ndarray) -> list[Any]:
        """Predictions that ignore the input, among which the baseline is the best."""
        return self.head.constants(labels)

    def summary(self, predictions: np.ndarray, labels: np.ndarray, widths: Any = None) -> Summary:
        """What a report shows of these rows, beside the claims."""

        def mean_loss_of(constant: Any) -> float:
            repeated = np.broadcast_to(constant, (len(labels), *np.shape(constant)))
            return float(self.scaled_losses(repeated, labels).mean())

        losses = self.scaled_losses(predictions, labels)
        return {
            "rows": len(labels),
            "mean": float(losses.mean()),
            "baseline": min(map(mean_loss_of, self.constants(labels))),
            "at_limit": int((losses == 1).sum()),
            "points": _points(labels, predictions, widths) if self.labels == "number" else [],
        }


def _points(labels: np.ndarray, predictions: np.ndarray, widths: Any) -> list[list[float]]:
    """Evenly spaced rows of a regression, for its picture."""
    shown = np.linspace(0, len(labels) - 1, min(len(labels), _PLOTTED_POINTS)).astype(int)
    shown = shown[abs(predictions[shown]) < 1e100]
    widths = np.ones(len(labels)) if widths is None else widths
    rows = zip(labels[shown], predictions[shown], widths[shown], strict=True)
    return [[float(f"{value:.5g}") for value in row] for row in rows]
