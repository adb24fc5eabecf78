"""A network as a `torch.export` program, which runs with torch alone."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from pbprior.base.errors import note
from pbprior.base.tensors import Inputs, each, example_like
from pbprior.data.readers.backbone import load_backbone


class Program(nn.Module):
    """`module` on preprocessed inputs, or on images if there is a backbone."""

    centre: Tensor
    spread: Tensor

    def __init__(self, module: nn.Module, preprocessing: dict[str, Any]) -> None:
        super().__init__()
        self.inner, self.backbone, self.spec = module, None, preprocessing["inputs"]
        self.any_length = "collated" in preprocessing
        if fitted := preprocessing.get("backbone"):
            self.backbone, size = load_backbone(preprocessing), preprocessing["size"]
            self.spec = {"shape": [3, size, size], "dtype": "float32"}
            self.register_buffer("spread", torch.tensor(fitted["spread"]))
            self.register_buffer("centre", torch.tensor(fitted["mean"]))
        self.eval()

    def forward(self, inputs: Inputs) -> Any:
        if self.backbone is not None:
            inputs = (self.backbone(inputs) - self.centre) / self.spread
        return self.inner(inputs)

    def traced(self, any_batch: bool) -> ExportedProgram:
        example = example_like(self.spec, rows=3 if any_batch else 1)
        free: Any = torch.export.Dim

        def sizes(tensor: Tensor) -> dict[int, Any]:
            lengths = range(1, tensor.dim() * self.any_length)
            return {0: free.DYNAMIC} | dict.fromkeys(lengths, free.AUTO)

        shapes = (each(sizes, example),) if any_batch else None
        with quiet_tracer(), torch.no_grad():
            trace = partial(torch.export.export, self, (example,), dynamic_shapes=shapes)
            try:
                exported = trace()
            except Exception:  # As when len(x) fixes the batch size. Dynamo can follow that.
                exported = trace(strict=True)
            for rows in (1, 5) if any_batch else (1,):
                other = example_like(self.spec, rows)
                found = exported.module()(other)
                torch.testing.assert_close(found, self(other), atol=1e-3, rtol=1e-3)
        return exported


def serialised(served: nn.Module, preprocessing: dict[str, Any]) -> bytes | None:
    """The program's file, or None with a note if torch cannot trace this network."""
    program = Program(served, preprocessing)
    try:
        content = _saved(program.traced(any_batch=True))
    except Exception:  # Tracing runs the user's code, and fails in many ways.
        try:
            content = _saved(program.traced(any_batch=False))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            note(
                f"torch.export cannot trace this network ({reason}), so there is no model.pt2. "
                "Use pbprior.load or pbprior predict."
            )
            return None
        note("The exported program takes one example at a time.")
    return content


def _saved(exported: ExportedProgram) -> bytes:
    with quiet_tracer():
        _follow_the_input(exported)
        torch.export.save(exported, file := io.BytesIO())
    return file.getvalue()


def _follow_the_input(exported: ExportedProgram) -> None:
    """Tracing writes the CPU into the graph, which would then fail after `.cuda()`."""
    graph, aten = exported.graph, torch.ops.aten
    given = next(n for n in graph.nodes if n.name in exported.graph_signature.user_inputs)
    for node in [node for node in graph.nodes if node.kwargs.get("device")]:
        is_assertion = "_assert_tensor_metadata" in str(node.target)
        if is_assertion or str(node.target).startswith("aten.to."):
            node.update_kwarg("device", None)
        if is_assertion:
            continue
        users, value = list(node.users), node.meta["val"]
        with graph.inserting_before(node.next):
            like = graph.call_function(aten.new_empty.default, (given, [0]), {"dtype": value.dtype})
            moved = graph.call_function(aten.type_as.default, (node, like))
        like.meta, moved.meta = node.meta | {"val": value.new_empty(0)}, dict(node.meta)
        for user in users:
            user.replace_input_with(node, moved)
        exported.graph_signature.replace_all_uses(node.name, moved.name)
    exported.graph_module.recompile()


@contextmanager
def quiet_tracer() -> Iterator[None]:
    """A failed trace prints pages of graph."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
