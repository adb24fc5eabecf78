"""A converted network is another classifier, so ONNX Runtime counts its errors again."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import ONNX
from pbprior.base.tensors import Inputs
from pbprior.bounds.claims import risk_bound
from pbprior.bounds.deployable import Candidate
from pbprior.bounds.rates import ABSTAINED, INVALID
from pbprior.bounds.rules import Rule, Target
from pbprior.certificate.issuing import target_message
from pbprior.certificate.records import Conversion, RunRecord
from pbprior.data.examples import Examples, Subset
from pbprior.data.module import SplitDataModule
from pbprior.deploy import onnx
from pbprior.deploy.runtime import Arrays, Raw, Session
from pbprior.deploy.served import Decision, served_risk
from pbprior.networks import forward
from pbprior.networks.forward import read_outputs
from pbprior.posterior.single_networks import assess_drawn, assess_prior

_CALIBRATION_EXAMPLES = 256
_CALIBRATION_BATCH = 16


class Converted(nn.Module):
    """From `Raw` inputs to logits, by ONNX Runtime, so that it is counted as any network is.

    Args:
        prior_set: If it is given, the weights have 8 bits, with scales from these examples.
    """

    def __init__(
        self,
        original: nn.Module,
        run: RunRecord,
        preprocessing: dict[str, Any],
        prior_set: Examples | None,
    ) -> None:
        super().__init__()
        self._run = run
        self._preprocessing = preprocessing
        self._decision = Decision(original, served_risk(run.risk, preprocessing), rule=None)
        # The model holds `forward.logits`, which has undone any ending but a Softmax.
        ending = forward.ending_of(original)
        setattr(self, forward.ENDING if ending == "Softmax" else forward.UNDONE_ENDING, ending)
        # The last of these is the one that ships.
        self._models = [onnx.scoring_model(original, preprocessing)]
        self._session = self._opened()
        if prior_set is not None:
            self._quantise(prior_set)

    def _opened(self) -> Session:
        with onnx.converting():  # The runtime may lack an operator.
            return Session(self._models[-1].SerializeToString(), self._preprocessing)

    def _quantise(self, prior_set: Examples) -> None:
        require(
            len(prior_set) > 0,
            "The 8-bit scales must come from S_k, which is empty at k = 0. Give --format onnx.",
        )
        first = Subset(prior_set, torch.arange(min(len(prior_set), _CALIBRATION_EXAMPLES)))
        batches = Raw(first).in_order(_CALIBRATION_BATCH)
        feeds = (self._session.feed(batch.inputs) for batch in batches)
        self._models.append(onnx.in_8_bits(self._models[0], feeds))
        self._session = self._opened()

    def forward(self, inputs: Inputs) -> Tensor:
        return torch.from_numpy(self._session.run(inputs)["logits"])

    def recounted(self, original: Candidate, data: SplitDataModule) -> Candidate:
        """The candidate keeps its δ and its density ratio. A rule's threshold is chosen again."""
        source, before = data.loaded, original.assessment
        data = data.with_source(replace(source, train=Raw(source.train)))
        claims = before.wanted if before else ("error",)
        beta = None
        if original.log_density_ratio is not None:
            row = self._run.row_at(original.k)
            after, upper = assess_drawn(
                self, data, row, claims, original.delta, original.log_density_ratio
            )
            beta = upper.beta
        else:
            rule = before.rule if before else None
            target = Target.of(rule, source.classes) if rule else Target()
            # The original's margin was measured in float64 too, which the runtime cannot do.
            margin = rule.margin if rule else 0.0
            after = assess_prior(
                self, data, original.k, target, claims, original.delta, least_margin=margin
            )
        if before and before.meets_target and not after.meets_target:
            raise PBPriorError(f"After the conversion: {target_message(after)}")
        return replace(
            original,
            errors=after.errors,
            bound=risk_bound(after.claims),
            assessment=after,
            trade_off=beta,
            test_error=None,
        )

    def file(
        self, rule: Rule | None, counted: Examples, progress: bool
    ) -> tuple[bytes, Conversion]:
        """model.onnx, once it has given the answers that were counted on these examples."""
        decision = self._decision.with_rule(rule)
        logits = torch.from_numpy(read_outputs(self, Raw(counted), lambda x: [x])[0]).float()
        contents = onnx.with_decision(self._models, decision, width=logits.size(1))
        session = Session(contents[-1], self._preprocessing)
        answers = session.answers(counted, decision.risk, rule, ONNX if progress else None)
        _require_as_counted(answers, decision, logits)
        facts: Conversion = {
            "format": "onnx",
            "runtime": version("onnxruntime"),
            "size": len(contents[-1]),
            "speed": session.examples_per_second(counted),
            "float_size": None,
            "float_speed": None,
        }
        if len(contents) > 1:
            floats = Session(contents[0], self._preprocessing)
            facts["format"] = "onnx-int8"
            facts["float_size"] = len(contents[0])
            facts["float_speed"] = floats.examples_per_second(counted)
        return contents[-1], facts


def _require_as_counted(answers: Arrays, decision: Decision, logits: Tensor) -> None:
    """The file's answers must be those of `decision` on the logits that were counted.

    A row within the margin of a threshold was counted against the claims, so it may go either way.
    """
    rule, classes = decision.rule, len(decision.risk.classes)
    decisions = [decision]
    if rule:
        thresholds = (rule.threshold - rule.margin, rule.threshold + rule.margin)
        decisions = [decision.with_rule(replace(rule, threshold=moved)) for moved in thresholds]
    counted = [each(logits) for each in decisions]
    for name in counted[0].keys() - {"probabilities"}:
        allowed = np.array([outputs[name].numpy() for outputs in counted])
        if decision.risk.labels == "class" and name in ("prediction", "top_k"):
            # The file answers "" for a spare output of the network, as it does for these.
            allowed[allowed >= classes] = ABSTAINED if rule and rule.abstains else INVALID
        require(
            _is_among(answers[name], allowed),
            "model.onnx gives other answers than those that were counted, so it gets no "
            "certificate. Export without --format.",
        )


def _is_among(found: np.ndarray, allowed: np.ndarray) -> bool:
    """Whether each value is one of those along the first axis, or for numbers between them."""
    if found.dtype.kind != "f":
        return bool((found == allowed).any(0).all())
    nearest = found.clip(allowed.min(0), allowed.max(0))
    return np.allclose(found, nearest, rtol=1e-13, equal_nan=True)
