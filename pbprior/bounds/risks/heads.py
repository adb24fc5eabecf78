"""The three kinds of label. A head says how a network's outputs answer for one, and how they train.

`outputs` is a tensor with a row for each example. `constants` are answers that ignore the input,
for a baseline, and `probes` are good and absurd answers, on which a loss is tried.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pbprior.bounds.fields import RiskFacts
from pbprior.bounds.rates import INVALID

LARGEST_LOG_WIDTH = 7.0
_MOST_CONSTANTS = 20
_GAP = 10  # A label is far if it is so many times further from the median than the next.
_MOST_WIDTHS = 100


def smoothed_step(margins: Any, temperature: float) -> Any:
    """Tends to 1 for a negative margin and 0 for a positive one, whatever the margins' scale."""
    return (-margins / (temperature * margins.abs().mean() + 1e-12)).sigmoid()


def far_from_the_rest(labels: np.ndarray) -> np.ndarray:
    """Which labels lie beyond a wide gap, as 9999999 does among prices. A heavy tail has none."""
    distances = abs(labels - np.median(labels))
    steps = np.unique(distances)
    steps = steps[max(2, (3 * len(steps) - 1) // 4) :]
    gaps = steps[:-1][steps[1:] > _GAP * steps[:-1]]
    return distances > gaps.min(initial=math.inf)


class ClassHead:
    """A score for each class. The highest wins, and of equal ones the first."""

    def predict(self, outputs: Any) -> Any:
        return outputs.argmax(1).masked_fill(outputs.isnan().any(1), INVALID)

    def training_loss(self, outputs: Any, labels: Any) -> None:
        """The recipe's cross-entropy serves, with its smoothing and class weights."""

    def surrogate(self, outputs: Any, labels: Any, temperature: float, rivals: int = 1) -> Any:
        """For the error: the label's score must beat all but `rivals` − 1 of the others."""
        column = labels.unsqueeze(1)
        others = outputs.scatter(1, column, -math.inf)
        rival = others.amax(1) if rivals == 1 else others.topk(rivals).values[:, -1]
        return smoothed_step(outputs.gather(1, column).squeeze(1) - rival, temperature).mean()

    def constants(self, labels: np.ndarray) -> list[Any]:
        return np.argsort(-np.bincount(labels), kind="stable")[:_MOST_CONSTANTS].tolist()

    def probes(self, labels: np.ndarray, classes: int) -> list[np.ndarray]:
        return [(labels + step) % classes for step in range(min(classes, _MOST_CONSTANTS))]


@dataclass(frozen=True)
class NumberHead:
    """The first output is (prediction − centre)/spread. The second is the log of a width, or 0."""

    centre: float = 0.0
    spread: float = 1.0

    def predict(self, outputs: Any) -> Any:
        found = outputs[:, 0].cpu().double()
        # As tensors, since the conversion to ONNX rounds Python's floats to float32.
        return found.new_tensor(self.centre) + found.new_tensor(self.spread) * found

    def widths(self, outputs: Any) -> Any:
        """How far off each prediction is expected to be, up to a common factor."""
        return _log_widths(outputs).cpu().double().exp()

    def misses(self, outputs: Any, labels: Any) -> Any:
        """In units of the spread."""
        scaled = ((labels - self.centre) / self.spread).float().flatten()
        return (outputs[:, 0] - scaled.to(outputs.device)).abs()

    def training_loss(self, outputs: Any, labels: Any) -> Any:
        """The mean miss, and for the widths the misses' likelihood under Laplace's distribution."""
        misses, log_widths = self.misses(outputs, labels), _log_widths(outputs)
        widths = log_widths.exp()
        # Capped, so that one far label cannot swamp the gradient.
        likelihood = misses.minimum(_MOST_WIDTHS * widths).detach() / widths + log_widths
        return (misses + 0.05 * (likelihood - likelihood.detach())).mean()

    def constants(self, labels: np.ndarray) -> list[Any]:
        return np.quantile(labels, np.linspace(0, 1, _MOST_CONSTANTS + 1)).tolist()

    def probes(self, labels: np.ndarray, classes: int) -> list[np.ndarray]:
        far = 1e6 * (1 + abs(labels).max())
        return [labels, labels[::-1], labels + far, labels - far]


def _log_widths(outputs: Any) -> Any:
    return outputs[:, 1].nan_to_num(0).clamp(-LARGEST_LOG_WIDTH, LARGEST_LOG_WIDTH)


class FlagsHead:
    """A logit for each of several yes-or-no labels."""

    def predict(self, outputs: Any) -> Any:
        return (outputs > 0).long().masked_fill(outputs.isnan(), INVALID)

    def training_loss(self, outputs: Any, labels: Any) -> Any:
        return (outputs.logaddexp(outputs.new_zeros(())) - labels * outputs).mean()

    def surrogate(self, outputs: Any, labels: Any, temperature: float) -> Any:
        return smoothed_step((2 * labels - 1) * outputs, temperature).mean()

    def constants(self, labels: np.ndarray) -> list[Any]:
        return [(labels.mean(0) > 0.5).astype(int)]

    def probes(self, labels: np.ndarray, classes: int) -> list[np.ndarray]:
        return [labels, 1 - labels, 0 * labels, 0 * labels + 1]


def head_of(facts: RiskFacts) -> Any:
    if facts["labels"] == "number":
        return NumberHead(facts["centre"], facts["spread"])
    return ClassHead() if facts["labels"] == "class" else FlagsHead()
