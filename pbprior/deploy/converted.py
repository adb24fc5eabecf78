"""A converted network is another classifier, so ONNX Runtime counts its errors again."""

import json
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import ONNX
from pbprior.base.tensors import Inputs
from pbprior.bounds.claims import risk_bound
from pbprior.bounds.deployable import Candidate
from pbprior.bounds.rates import ABSTAINED, INVALID
from pbprior.bounds.risks import stored_risk
from pbprior.bounds.rules import Rule, Target
from pbprior.certificate.issuing import target_message
from pbprior.certificate.records import Conversion, RunRecord
from pbprior.data.examples import Examples
from pbprior.data.module import SplitDataModule
from pbprior.deploy import decision, network
from pbprior.deploy.graph import Graph
from pbprior.deploy.preprocessing import network_inputs
from pbprior.deploy.runtime import Raw, Session, decoded
from pbprior.deploy.served import Decision, shown_names
from pbprior.networks import forward
from pbprior.networks.forward import read_outputs
from pbprior.posterior.single_networks import assess_drawn, assess_prior


class Converted(nn.Module):
    """From `Raw` inputs to logits, by ONNX Runtime. It is counted as any network is.

    With a `prior_set`, which gives the scales, its weights have 8 bits.
    """

    def __init__(
        self,
        original: nn.Module,
        run: RunRecord,
        preprocessing: dict[str, Any],
        prior_set: Examples | None,
    ) -> None:
        super().__init__()
        self.run, self.preprocessing, self._in_8_bits = run, preprocessing, prior_set is not None
        self._risk = stored_risk(run.risk, shown_names(preprocessing))
        self._ending = vars(original).get(forward.ENDING)
        setattr(self, forward.UNDONE_ENDING, self._ending)
        self._floats = self._core = network.in_floats(original, preprocessing)
        if prior_set is not None:
            self._core = network.in_8_bits(self._floats, prior_set)
        graph, logits = self._to_logits(self._core)
        graph.output("logits", logits, np.float32, ["outputs"])
        try:
            self._session = Session(graph.serialised(), preprocessing)
        except Exception as error:  # Such as an operator that the runtime lacks.
            raise network.unconvertible(error) from error

    def forward(self, inputs: Inputs) -> Tensor:
        return torch.from_numpy(self._session.run(inputs)["logits"])

    def _to_logits(self, core: ModelProto) -> tuple[Graph, str]:
        graph = Graph(core)
        (scores,) = graph.through(core, network_inputs(graph, self.preprocessing))
        if self._ending == "Softmax":  # `forward.logits` has undone the other endings.
            scores = graph("Log", graph("Add", scores, np.float32(1e-37)))
        return graph, scores

    def recounted(self, original: Candidate, data: SplitDataModule) -> Candidate:
        """It keeps its δ and its density ratio. A rule's threshold is chosen again."""
        source, found, k = data.loaded, original.assessment, original.k
        data = data.with_source(replace(source, train=Raw(source.train)))
        claims, rule, beta = found.wanted if found else ("error",), found and found.rule, None
        if original.log_density_ratio is not None:
            row = next(row for row in self.run.rows if row.k == k)
            found, upper = assess_drawn(
                self, data, row, claims, original.delta, original.log_density_ratio
            )
            beta = upper.beta
        else:
            target = Target.of(rule, source.classes) if rule else Target()
            # The original's margin was measured in float64 too, which the runtime cannot do.
            least = rule.margin if rule else 0.0
            found = assess_prior(self, data, k, target, claims, original.delta, least_margin=least)
        if not found.meets_target and original.assessment and original.assessment.meets_target:
            raise PBPriorError(f"After the conversion: {target_message(found)}")
        counted: dict[str, Any] = {"errors": found.errors, "bound": risk_bound(found.claims)}
        return replace(original, **counted, assessment=found, trade_off=beta, test_error=None)

    def file(
        self, rule: Rule | None, counted: Examples, progress: bool
    ) -> tuple[bytes, Conversion]:
        """model.onnx, after it has given the answers that were counted on these examples."""
        rows, deciding = Raw(counted), Decision(self, self._risk, rule)
        width = self(rows.inputs(torch.tensor([0]))).size(1)
        content = self._with_decision(self._core, deciding, width)
        session = Session(content, self.preprocessing)
        self._require_as_counted(session.outputs(rows, ONNX if progress else None), rule, rows)
        facts: Conversion = {
            "format": "onnx-int8" if self._in_8_bits else "onnx",
            "runtime": version("onnxruntime"),
            "size": len(content),
            "speed": session.examples_per_second(rows),
            "float_size": None,
            "float_speed": None,
        }
        if self._in_8_bits:
            floats = self._with_decision(self._floats, deciding, width)
            facts["float_size"] = len(floats)
            facts["float_speed"] = Session(floats, self.preprocessing).examples_per_second(rows)
        return content, facts

    def _with_decision(self, core: ModelProto, deciding: Decision, width: int) -> bytes:
        graph, logits = self._to_logits(core)
        decision.add_outputs(graph, logits, deciding, width)
        return graph.serialised(classes=json.dumps(list(self._risk.classes)))

    def _require_as_counted(
        self, outputs: dict[str, np.ndarray], rule: Rule | None, rows: Examples
    ) -> None:
        """Rows within the margin of a threshold were counted against the claims either way."""
        served = decoded(outputs, self._risk, rule)
        logits = torch.from_numpy(read_outputs(self, rows, lambda x: [x])[0]).float()
        steps = (-rule.margin, rule.margin) if rule else (0.0,)
        rules = [rule and replace(rule, threshold=rule.threshold + step) for step in steps]
        counted = [Decision(self, self._risk, moved)(logits) for moved in rules]
        no_class = ABSTAINED if rule and rule.abstains else INVALID
        for each in counted if self._risk.labels == "class" else ():  # A spare output has no name.
            for name in each.keys() & {"prediction", "top_k"}:
                each[name] = each[name].where(each[name] < len(self._risk.classes), no_class)
        names = counted[0].keys() - {"probabilities"}
        require(
            all(_is_among(served[n], [each[n].numpy() for each in counted]) for n in names),
            "model.onnx gives other answers than those that were counted, so it gets no "
            "certificate. Export without --format.",
        )


def _is_among(found: np.ndarray, allowed: list[np.ndarray]) -> bool:
    if found.dtype.kind != "f":
        return bool((found == np.array(allowed)).any(0).all())
    lowest, highest = np.min(allowed, 0), np.max(allowed, 0)
    return np.allclose(found, found.clip(lowest, highest), rtol=1e-13, equal_nan=True)
