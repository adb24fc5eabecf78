"""The end of model.onnx: the `Decision`, converted, with its classes as names."""

import numpy as np

from pbprior.bounds.rates import ABSTAINED, INVALID, OTHER
from pbprior.deploy import network
from pbprior.deploy.graph import Graph
from pbprior.deploy.served import Decision
from pbprior.report.sentences import answer_name


def add_outputs(graph: Graph, logits: str, decision: Decision, width: int) -> None:
    """There are `width` logits. The classes of the decision's risk are the names to answer with."""
    model, examples = network.of_decision(decision, width)
    risk, rule, count = decision.risk, decision.rule, len(decision.risk.classes)
    for (name, like), value in zip(examples.items(), graph.through(model, [logits]), strict=True):
        dtype = like.numpy().dtype
        if risk.labels == "class" and name in ("prediction", "top_k"):
            codes = [*range(count + 1), OTHER, ABSTAINED, INVALID]  # Those below 0 count backwards.
            positive = rule.positive if rule else None
            names = [answer_name(code, list(risk.classes), positive) for code in codes]
            dtype = np.dtype(object)
            value = graph("Gather", np.array(names, dtype), graph("Min", value, count))
        graph.output(name, value, dtype, like.shape[1:])
