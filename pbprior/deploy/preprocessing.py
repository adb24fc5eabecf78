"""The start of model.onnx: what preprocessing.json describes, as nodes."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from pbprior.base.errors import note
from pbprior.base.files import leaves
from pbprior.data.tables import cells, columns
from pbprior.data.tables.columns import Column, respellable
from pbprior.deploy.graph import Graph
from pbprior.deploy.runtime import has_image_bytes
from pbprior.report.tables import number_form

# What `cells.clean` drops anywhere in a cell, and what it takes for a space.
_HIDDEN = r"\x{feff}\x{200b}\x{200e}\x{200f}\x{1a}"
_SPACE = rf"[\s\v\x{{1c}}-\x{{1f}}\x{{85}}\pZ{_HIDDEN}]"


def network_inputs(graph: Graph, preprocessing: dict[str, Any]) -> list[str]:
    spec = preprocessing["inputs"]
    if "columns" in preprocessing:
        decimal = preprocessing.get("decimal", "point")
        parts = [
            _one_hot(graph, column, decimal) if "categories" in column else _scaled(graph, column)
            for column in preprocessing["columns"]
        ]
        return [graph("Concat", *parts, axis=1)]
    if has_image_bytes(preprocessing):
        size = preprocessing.get("size")
        channels, *sides = (3, size, size) if size else spec["shape"]
        images = graph.input("images", np.uint8, [*sides, channels])
        images = graph("Transpose", images, perm=[0, 3, 1, 2])
        return [graph("Div", graph.cast(images, np.float32), np.float32(255))]
    if "names" in preprocessing:
        dtype = np.float64 if spec["dtype"] == "float32" else spec["dtype"]
        given = graph.side_by_side([graph.input(name, dtype) for name in preprocessing["names"]])
        return [graph.cast(given, spec["dtype"])]
    return [
        graph.input(name, leaf["dtype"], _shape(name, leaf, "collated" in preprocessing))
        for name, leaf in leaves(spec).items()
    ]


def _shape(name: str, leaf: dict[str, Any], is_padded: bool) -> list[int | str]:
    return [f"{name} {axis}" if is_padded else size for axis, size in enumerate(leaf["shape"], 1)]


def _scaled(graph: Graph, column: Column) -> str:
    """As `scaling.apply`. ONNX Runtime has no asinh in float64, so centring comes first."""
    terms, given = column["scaling"], graph.input(column["name"], np.float64)
    if form := number_form(column):
        note(f"model.onnx takes the column {column['name']} as {form}.")
    is_gap, shifted = graph("IsNaN", given), graph("Sub", given, terms["centre"])
    tamed = graph("Asinh", graph.cast(graph("Div", shifted, terms["width"]), np.float32))
    tamed = graph("Sub", graph("Where", is_gap, np.float32(0), tamed), np.float32(terms["mean"]))
    limits = np.float32(-columns.LARGEST), np.float32(columns.LARGEST)
    found = graph("Clip", graph("Div", tamed, np.float32(terms["std"])), *limits)
    return graph.side_by_side([found, graph.cast(is_gap, np.float32)][: 1 + column["flag_missing"]])


def _one_hot(graph: Graph, column: Column, decimal: str) -> str:
    given = graph.input(column["name"], object)
    terms, loose = (decimal, column.get("code", False)), set(respellable(column).values())
    patterns = {name: spellings(name, *terms, name in loose) for name in column["categories"]}
    for digit, truth in (("0", "false"), ("1", "true")):
        if respellable(column).get(digit) == truth:
            patterns[truth] += f"|{spellings(digit, decimal, False, False)}"
    matches = [graph("RegexFullMatch", given, pattern=pattern) for pattern in patterns.values()]
    return graph.cast(graph.side_by_side(matches), np.float32)


def spellings(name: str, decimal: str, is_code: bool, any_case: bool) -> str:
    """An RE2 pattern for the usual spellings that the table reader takes for this category.

    Any other counts as unknown, in the recount too.
    """
    forms = {name, unicodedata.normalize("NFD", name)}
    found = [f"{_SPACE}+".join(map(_literal, form.split(" "))) for form in sorted(forms)]
    if any_case:
        found = ["(?i:" + form.removesuffix(_literal(".")) + r"\.?)" for form in found]
    if name in ("", "true", "false"):
        words = [name] if name else sorted(cells.MISSING)
        found = [f"(?i:{_literal(word)})" for word in words]
    elif re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e-\d+)?", name):
        whole, _, fraction = f"{Decimal(name):f}".partition(".")
        mark, thousands = (",", r"\.") if decimal == "comma" else (r"\.", ",")
        found.append(f"{whole}{mark}{fraction or 0}0*")
        if not fraction:
            found += [f"{whole[:-3]}{thousands}{whole[-3:]}"] * (1000 <= abs(int(whole)) < 10**6)
            found += [f"0*{whole}"] * is_code
    return f"{_SPACE}*(?:{'|'.join(found)}){_SPACE}*"


def _literal(text: str) -> str:
    signs = (c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)
    return f"[{_HIDDEN}]*".join(signs)
