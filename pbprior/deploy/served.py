"""The served module: preprocessing, any backbone, the network and the rule. No Lightning.

`load`, model.pt2 and model.onnx all run it. They differ in the form of input that they start from.
"""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.base.tensors import Inputs
from pbprior.bounds.fields import RiskFacts
from pbprior.bounds.risks import Risk, stored_risk
from pbprior.bounds.risks.heads import NumberHead
from pbprior.bounds.rules import Rule
from pbprior.certificate.records import RunRecord
from pbprior.data.cells import LARGEST
from pbprior.data.readers.backbone import load_backbone
from pbprior.networks import forward


class Served(nn.Module):
    """From a batch of inputs to the certified answer.

    A plain classifier returns its scores. A regression returns the columns prediction and relative
    width, and then the ends of any interval. Anything else returns the dict of `Decision`.

    Args:
        decision: With None, the module stops at the scores.
        takes: "inputs" are what the network takes, as the data readers give them to `predict`.
            With "images", a run that has a backbone takes RGB images in [0, 1], as model.pt2 does.
            "raw" is what model.onnx takes: images as bytes, with their channels last, or a table
            as one matrix of doubles, in which a category is its place in the column's list.

    Attributes:
        spec: The form of one example, as `tensors.spec_of` gives it.
        any_length: A `collate_fn` pads each batch to its own shape.
    """

    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        network: nn.Module,
        preprocessing: dict[str, Any],
        decision: "Decision | None",
        takes: Literal["inputs", "images", "raw"] = "inputs",
    ) -> None:
        super().__init__()
        self.network = network
        self.decision = decision
        self.spec = preprocessing["inputs"]
        self.any_length = "collated" in preprocessing
        self.backbone: nn.Module | None = None
        self.table: Table | None = None
        self._takes_bytes = self._takes_doubles = False
        if takes != "inputs" and "backbone" in preprocessing:
            self._add_backbone(preprocessing)
        if takes == "raw":
            self._start_from_raw(preprocessing)
        self.eval()

    def _add_backbone(self, preprocessing: dict[str, Any]) -> None:
        self.backbone = load_backbone(preprocessing)
        self.register_buffer("centre", torch.tensor(preprocessing["backbone"]["mean"]))
        self.register_buffer("spread", torch.tensor(preprocessing["backbone"]["spread"]))
        size = preprocessing["size"]
        self.spec = {"shape": [3, size, size], "dtype": "float32"}

    def _start_from_raw(self, preprocessing: dict[str, Any]) -> None:
        if "columns" in preprocessing:
            self.table = Table(preprocessing["columns"])
            self.spec = {"shape": [len(preprocessing["columns"])], "dtype": "float64"}
        elif has_image_bytes(preprocessing):
            self._takes_bytes = True
            channels, *sides = self.spec["shape"]
            self.spec = {"shape": [*sides, channels], "dtype": "uint8"}
        elif "names" in preprocessing and self.spec["dtype"] == "float32":
            self._takes_doubles = True
            self.spec = self.spec | {"dtype": "float64"}

    def forward(self, inputs: Inputs) -> Tensor | dict[str, Tensor]:
        logits = forward.logits(self.network, self.preprocessed(inputs))
        decision = self.decision
        if decision is None or decision.reads_the_scores:
            return logits
        if decision.risk.labels != "number":
            return decision(logits)
        prediction, *ends = decision(logits).values()
        return torch.stack([prediction, decision.risk.head.widths(logits), *ends], dim=1)

    def preprocessed(self, inputs: Inputs) -> Inputs:
        if self.table is not None:
            return self.table(inputs)
        if self._takes_doubles:
            return inputs.float()
        if self._takes_bytes:
            inputs = inputs.permute(0, 3, 1, 2).contiguous().float() / 255
        if self.backbone is not None:
            inputs = (self.backbone(inputs) - self.centre) / self.spread
        return inputs


class Table(nn.Module):
    """Encodes a table as the table reader does for training. A test holds the two together.

    It takes a matrix of doubles. A gap in a column of numbers is NaN. A category is its place in
    the column's list, and any other value is an unknown one.
    """

    numeric: Tensor
    scaling: Tensor
    categorical: Tensor
    codes: Tensor
    order: Tensor

    def __init__(self, columns: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        numeric = [place for place, column in enumerate(columns) if "categories" not in column]
        rank = {place: rank for rank, place in enumerate(numeric)}
        # For each one-hot input: its column, and the code that switches it on.
        categorical: list[int] = []
        codes: list[int] = []
        # `forward` makes the scaled numbers, their flags and the one-hot inputs, and then sorts.
        order = []
        for place, column in enumerate(columns):
            if place in rank:
                order.append(rank[place])
                if column["flag_missing"]:
                    order.append(len(numeric) + rank[place])
            for code in range(len(column.get("categories", ()))):
                order.append(2 * len(numeric) + len(codes))
                categorical.append(place)
                codes.append(code)
        terms = ("centre", "width", "mean", "std")
        scaling = [[columns[place]["scaling"][term] for place in numeric] for term in terms]
        self.register_buffer("numeric", torch.tensor(numeric, dtype=torch.long))
        self.register_buffer("scaling", torch.tensor(scaling, dtype=torch.float64))
        self.register_buffer("categorical", torch.tensor(categorical, dtype=torch.long))
        self.register_buffer("codes", torch.tensor(codes, dtype=torch.float64))
        self.register_buffer("order", torch.tensor(order))

    def forward(self, cells: Tensor) -> Tensor:
        parts = []
        if len(self.numeric):
            numbers = cells.index_select(1, self.numeric)
            parts += [self._scaled(numbers), numbers.isnan()]
        if len(self.categorical):
            parts.append(cells.index_select(1, self.categorical) == self.codes)
        return torch.cat([part.float() for part in parts], dim=1).index_select(1, self.order)

    def _scaled(self, numbers: Tensor) -> Tensor:
        centre, width, mean, std = self.scaling
        shifted = (numbers.where(~numbers.isnan(), centre) - centre) / width
        # This is asinh, which ONNX Runtime lacks in float64.
        tamed = shifted.sign() * (shifted.abs() + (shifted * shifted + 1).sqrt()).log()
        return ((tamed - mean) / std).clamp(-LARGEST, LARGEST)


class Decision(nn.Module):
    """From `network`'s logits to the answers: the risk's prediction, under the rule.

    A class is given by its place, or by one of the codes below 0 in `bounds.rates`.
    """

    def __init__(self, network: nn.Module, risk: Risk, rule: Rule | None) -> None:
        super().__init__()
        self.risk = risk
        self.rule = rule
        # With the network's ending, `forward.probabilities` and its like take this in its place.
        setattr(self, forward.ENDING, forward.ending_of(network))

    def with_rule(self, rule: Rule | None) -> "Decision":
        other = copy.copy(self)
        other.rule = rule
        return other

    @property
    def reads_the_scores(self) -> bool:
        """Whether the answer is the highest score, or the signs of several labels' scores."""
        return self._is_plain and self.risk.labels != "number"

    @property
    def adds_nothing(self) -> bool:
        """Whether the network's own outputs give the answer."""
        return self.reads_the_scores or (self._is_plain and self.risk.head == NumberHead())

    @property
    def _is_plain(self) -> bool:
        return self.rule is None and type(self.risk).predict is Risk.predict

    def forward(self, logits: Tensor) -> dict[str, Tensor]:
        logits = logits.cpu()  # Thresholds are compared in float64, which some devices lack.
        if self.risk.labels == "number":
            return self._numbers(logits)
        if self.risk.labels == "flags":
            probabilities = logits.sigmoid()[:, : len(self.risk.classes)]
            return {"prediction": self.risk.predict(logits), "probabilities": probabilities}
        return self._classes(logits)

    def _numbers(self, logits: Tensor) -> dict[str, Tensor]:
        prediction = self.risk.predict(logits)
        if self.rule is None:
            return {"prediction": prediction}
        reach = _threshold(self.rule).abs() * self.risk.head.widths(logits)
        return {"prediction": prediction, "lower": prediction - reach, "upper": prediction + reach}

    def _classes(self, logits: Tensor) -> dict[str, Tensor]:
        rule, classes = self.rule, len(self.risk.classes)
        answers = self.risk.predict(logits)
        probabilities = forward.probabilities(logits, self)[:, :classes]
        found = {"prediction": answers, "probabilities": probabilities}
        if answers.dim() == 2:
            found |= {"prediction": answers[:, 0], "top_k": answers}
        if rule and rule.covers:
            scores = forward.log_probabilities(logits, self)[:, :classes]
            found["set"] = scores.double() >= _threshold(rule)
        elif rule:
            scores = forward.log_odds(logits, rule.positive, self, rule.score == "outputs")
            above, below = rule.sides(classes)
            if above is not None:
                answers = torch.full_like(answers, above)
            found["prediction"] = answers.where(scores.double() >= _threshold(rule), below)
        return found


def _threshold(rule: Rule) -> Tensor:
    """As a tensor, since the conversion to ONNX rounds Python's floats to float32."""
    return torch.tensor(rule.threshold, dtype=torch.float64)


def has_image_bytes(preprocessing: dict[str, Any]) -> bool:
    return preprocessing["kind"] == "images" or preprocessing.get("pixels", False)


def served_risk(facts: RiskFacts, preprocessing: dict[str, Any]) -> Risk:
    """The run's risk, with the classes as they are answered: numbered labels stay numbers."""
    names, numbered = preprocessing["classes"], preprocessing.get("class_names")
    return stored_risk(facts, [str(numbered.index(name)) for name in names] if numbered else names)


def require_share_of_delta(run: RunRecord, classifier: str) -> None:
    """A run that named its classifier in advance has no δ left for another."""
    named = run.deployable.named
    require(
        named is None or (named != "gibbs" and classifier in ("best", named)),
        f"This run gave all of δ to the {named} classifier, so no other can be exported. Run fit "
        "again with --certify all, and without a target.",
    )
