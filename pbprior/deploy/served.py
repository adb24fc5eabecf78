"""What a certified network answers: its risk's prediction, under its rule. No Lightning."""

from typing import Any

import torch
from torch import Tensor, nn

from pbprior.base.tensors import Inputs
from pbprior.bounds.risks import Risk
from pbprior.bounds.risks.heads import NumberHead
from pbprior.bounds.rules import Rule
from pbprior.networks import forward


def shown_names(preprocessing: dict[str, Any]) -> list[str]:
    """The classes as they are answered. Labels that were given as numbers stay numbers."""
    names, numbered = preprocessing["classes"], preprocessing.get("class_names")
    return [str(numbered.index(name)) for name in names] if numbered else names


class Decision(nn.Module):
    """From `network`'s logits to the answers. `predict`, model.pt2 and model.onnx all run it.

    A class is given by its place, or by one of the codes below 0 in `bounds.rates`.
    """

    def __init__(self, network: nn.Module, risk: Risk, rule: Rule | None) -> None:
        super().__init__()
        self.risk, self.rule = risk, rule
        setattr(self, forward.ENDING, vars(network).get(forward.ENDING))

    @property
    def is_plain(self) -> bool:
        """Whether the answer is the highest score, the signs of the flags, or a number alone."""
        return self.rule is None and type(self.risk).predict is Risk.predict

    def forward(self, logits: Tensor) -> dict[str, Tensor]:
        logits = logits.cpu()  # Thresholds are compared in float64, which some devices lack.
        risk, rule, classes = self.risk, self.rule, len(self.risk.classes)
        # A tensor, since the conversion to ONNX rounds Python's floats to float32.
        threshold = torch.tensor(rule.threshold if rule else 0.0, dtype=torch.float64)
        answers = risk.predict(logits)
        if risk.labels == "flags":
            return {"prediction": answers, "probabilities": logits.sigmoid()[:, :classes]}
        if risk.labels == "number":
            if rule is None:
                return {"prediction": answers}
            reach = threshold.abs() * risk.head.widths(logits)
            return {"prediction": answers, "lower": answers - reach, "upper": answers + reach}
        chances = forward.probabilities(logits, self)[:, :classes]
        found = {"prediction": answers, "probabilities": chances}
        if answers.dim() == 2:
            found |= {"prediction": answers[:, 0], "top_k": answers}
        if rule and rule.covers:
            logs = forward.log_probabilities(logits, self)[:, :classes]
            found["set"] = logs.double() >= threshold
        elif rule:
            odds = forward.log_odds(logits, rule.positive, self, rule.score == "outputs")
            above, below = rule.sides(classes)
            answers = answers if above is None else torch.full_like(answers, above)
            found["prediction"] = answers.where(odds.double() >= threshold, below)
        return found


class Served(nn.Module):
    """From preprocessed inputs to the certified answer.

    A plain classifier returns its scores. A regression returns the columns prediction and relative
    width, and then the ends of any interval. Anything else returns the dict of `Decision`.
    """

    def __init__(self, network: nn.Module, risk: Risk, rule: Rule | None) -> None:
        super().__init__()
        self.network, self.decision = network, Decision(network, risk, rule)
        self.eval()

    @property
    def adds_nothing(self) -> bool:
        """Whether the network's own outputs give the answer."""
        head = self.decision.risk.head
        return self.decision.is_plain and (not isinstance(head, NumberHead) or head == NumberHead())

    def forward(self, inputs: Inputs) -> Tensor | dict[str, Tensor]:
        logits, risk = forward.logits(self.network, inputs), self.decision.risk
        if risk.labels == "number":
            prediction, *ends = self.decision(logits).values()
            return torch.stack([prediction, risk.head.widths(logits), *ends], dim=1)
        return logits if self.decision.is_plain else self.decision(logits)
