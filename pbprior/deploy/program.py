"""model.pt2: the served module as a `torch.export` program, which runs with torch alone."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from pbprior.base.errors import note
from pbprior.base.tensors import each, example_like
from pbprior.deploy.served import Served


def serialised(served: Served) -> bytes | None:
    """The program's file, or None with a note if torch cannot trace this network."""
    # Tracing runs the user's code, and fails in many ways.
    with suppress(Exception):
        return _saved(traced(served, served.spec, any_length=served.any_length))
    try:
        content = _saved(traced(served, served.spec, any_batch=False))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        note(
            f"torch.export cannot trace this network ({reason}), so there is no model.pt2. "
            "Use pbprior.load or pbprior predict."
        )
        return None
    note("The exported program takes one example at a time.")
    return content


def traced(
    module: nn.Module, spec: dict[str, Any], *, any_batch: bool = True, any_length: bool = False
) -> ExportedProgram:
    """Traces `module` on made-up inputs of the form `spec`, and tries it at other batch sizes."""

    def free_axes(tensor: Tensor) -> dict[int, Any]:
        lengths = dict.fromkeys(range(1, tensor.dim()), Dim.AUTO) if any_length else {}
        return {0: Dim.DYNAMIC} | lengths

    example = example_like(spec, rows=3 if any_batch else 1)
    shapes = (each(free_axes, example),) if any_batch else None
    with quiet_tracer(), torch.no_grad():
        try:
            program = torch.export.export(module, (example,), dynamic_shapes=shapes)
        except Exception:  # As when len(x) fixes the batch size. Dynamo can follow that.
            program = torch.export.export(module, (example,), dynamic_shapes=shapes, strict=True)
        runnable = program.module()
        for rows in (1, 5) if any_batch else (1,):
            other = example_like(spec, rows)
            torch.testing.assert_close(runnable(other), module(other), atol=1e-3, rtol=1e-3)
    return program


def _saved(program: ExportedProgram) -> bytes:
    file = io.BytesIO()
    with quiet_tracer():
        _follow_the_inputs_device(program)
        torch.export.save(program, file)
    return file.getvalue()


def _follow_the_inputs_device(program: ExportedProgram) -> None:
    """Tracing writes the CPU into the graph, which would then fail after `.cuda()`.

    So each tensor that the graph makes or moves on the CPU is sent on to the input's device.
    """
    graph, aten = program.graph, torch.ops.aten
    given = next(node for node in graph.nodes if node.name in program.graph_signature.user_inputs)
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
        like.meta = node.meta | {"val": value.new_empty(0)}
        moved.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, moved)
        program.graph_signature.replace_all_uses(node.name, moved.name)
    program.graph_module.recompile()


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
