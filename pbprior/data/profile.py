"""A summary of a run's inputs, by which a batch from another distribution is recognised.

An honest batch may be any slice, such as one class or the top of a sorted column. So a batch is
unfamiliar only where many of its rows lie where the run had next to none. No network sees this.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.files import leaves
from pbprior.base.tensors import tensors
from pbprior.data.cells import is_missing
from pbprior.data.examples import Examples, raw_cells

Summary = dict[str, Any]
"""Of one column, as in preprocessing.json, which docs/runs.md describes."""

_VALUE_LEVELS = (0, 0.1, 0.5, 0.9, 1)
_SIZE_LEVELS = (0, 0.01, 0.03, 0.1, 0.5, 0.9, 0.97, 0.99, 1)
_MOST_CELLS, _MOST_ROWS = 4_000_000, 50_000  # Of the sample that is summarised.
_MOST_COLUMNS = 200  # A wider array is summarised as a whole.
_MOST_RARE = 500
_MOST_SHOWN = 5
_FEWEST_ROWS, _FEWEST_VALUES = 3, 20  # To judge a batch, and to take quantiles.
_FEWEST_ODD, _PLENTY = 5, 20  # Counts of odd rows.
# How far beyond the run's range, in lengths of its tail, and how many distinct values there.
_REACHES = ((2.0, 3), (1.0, 5), (0.5, 10), (0.0, 100))
_UNIT_FACTOR = 20  # A change of size that suggests other units.
_LARGEST = "largest value"


class Sample:
    """A random sample of fixed size from inputs that come in parts. It keeps their order.

    Each row draws a lot, and the lowest lots stay. So the sample is the same however the inputs are
    cut, and a file in parts is judged just as it would be in one piece.
    """

    def __init__(self, preprocessing: dict[str, Any]) -> None:
        self.preprocessing = preprocessing
        self.rows = 0
        self.columns: dict[str, np.ndarray] = {}
        self.lots = np.empty(0)
        self._random = np.random.default_rng(0)
        width = sum(math.prod(leaf["shape"]) for leaf in leaves(preprocessing["inputs"]).values())
        width = len(preprocessing.get("columns", ())) or width
        self._size = min(max(_MOST_CELLS // max(width, 1), 200), _MOST_ROWS)

    def add(self, examples: Examples) -> "Sample":
        self.rows += len(examples)
        lots = np.append(self.lots, self._random.random(len(examples)))
        kept = np.sort(np.argpartition(lots, min(self._size, len(lots)) - 1)[: self._size])
        old, new = kept[kept < len(self.lots)], kept[kept >= len(self.lots)] - len(self.lots)
        self.lots = lots[kept]
        if len(new):
            for name, found in _columns(examples, torch.from_numpy(new), self.preprocessing):
                self.columns[name] = np.append(self.columns.get(name, found)[old], found)
        return self


def profile_of(examples: Examples, preprocessing: dict[str, Any], units: int) -> dict[str, Any]:
    """`units` is the number of independent examples, which with groups is not that of the rows."""
    sample = Sample(preprocessing).add(examples)
    columns = {name: _summary(name, found) for name, found in sample.columns.items()}
    return {"rows": len(examples), "units": min(units, len(sample.lots)), "columns": columns}


def unfamiliar(sample: Sample) -> str | None:
    """A sentence for each column that plainly is not as it was in the run, or None."""
    preprocessing = sample.preprocessing
    profile = preprocessing["profile"]
    if sample.rows < _FEWEST_ROWS or not profile["columns"]:
        return None
    dates = {column["name"] for column in preprocessing.get("columns", ()) if "date" in column}
    dates.add(preprocessing.get("time"))
    is_grouped = profile["units"] < min(profile["rows"], 20_000)
    faults, deciles = [], {}
    for name, found in sample.columns.items():
        usual = profile["columns"].get(name)
        if usual is None:
            continue
        if name in dates and "values" in usual:
            # Time moves on, so later dates are expected, and so is a batch of a single date.
            _, _, middle, _, last = usual["values"]
            found = np.where((last < found) & (found < _UNIT_FACTOR * abs(last)), middle, found)
            usual = usual | {"commonest": 1.0}
        fault = _lacking(found, usual, rows=sample.rows, seen=profile["rows"])
        fault = fault or _displaced(found, usual, profile["units"], is_grouped)
        if fault:
            faults.append(f"{name} {fault}")
        elif "values" in usual and np.isfinite(found).sum() >= _PLENTY:
            deciles[name] = np.nanquantile(found, _VALUE_LEVELS[1:-1])
    faults += _swapped(deciles, profile["columns"])
    kind = "column" if {"columns", "names"} & preprocessing.keys() else "array"
    sentences = [f"The {kind} {fault}." for fault in faults[:_MOST_SHOWN]]
    if len(faults) > _MOST_SHOWN:
        sentences.append(f"{len(faults) - _MOST_SHOWN:,} more are unfamiliar too.")
    return " ".join(sentences) or None


def _columns(
    examples: Examples, rows: Tensor, preprocessing: dict[str, Any]
) -> Iterator[tuple[str, np.ndarray]]:
    """Numbers with NaN for a gap. Or texts, with "" for a gap and None for a known category."""
    if "backbone" in preprocessing:  # An ONNX export never shows the features.
        return
    if "columns" not in preprocessing:
        batches = [dict(_measures(examples.inputs(r), preprocessing)) for r in rows.split(256)]
        for name in batches[0]:
            yield name, torch.cat([batch[name] for batch in batches]).double().numpy()
        return
    # In parts, since each text is padded to the longest.
    parts = zip(*(map(raw_cells, examples.raw(part)) for part in rows.split(500)), strict=True)
    cells, identities = map(np.concatenate, parts), examples.identity(rows).T
    for column, found, places in zip(preprocessing["columns"], cells, identities, strict=True):
        if "categories" in column:
            gaps = set(filter(is_missing, set(found)))
            is_gap = [text in gaps for text in found]
            found[places.numpy() >= 0] = None
            found[is_gap] = ""
        yield column["name"], found


def _measures(inputs: Any, preprocessing: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """One number for each example: a column of a short row, or a measure of a whole input."""
    if "names" in preprocessing:
        yield from zip(preprocessing["names"], inputs.T, strict=True)
        return
    is_padded = "collated" in preprocessing
    for name, part in zip(leaves(preprocessing["inputs"]), tensors(inputs), strict=True):
        if not part.is_floating_point() or part.numel() == 0:  # Tokens and masks have no scale.
            continue
        rows = part.reshape(len(part), -1)
        yield f"{name} ({_LARGEST})", rows.abs().amax(1)
        if part.dim() <= 2 and rows.size(1) <= _MOST_COLUMNS and not is_padded:
            yield from ((f"{name}[:, {place}]", column) for place, column in enumerate(rows.T))
        elif not is_padded:
            yield f"{name} (mean)", rows.mean(1)


def _summary(name: str, found: np.ndarray) -> Summary:
    if found.dtype == object:
        counts = Counter(text for text in found if text)
        rare = {text for text, count in counts.most_common(_MOST_RARE) if count > 1}
        unknown = sum(count for text, count in counts.items() if text not in rare)
        shares = {"gaps": _share(found == ""), "unknown": round(unknown / len(found), 6)}
        return shares | {"rare": sorted(map(_hashed, rare))}
    values = found[np.isfinite(found)]
    summary: Summary = {"gaps": _share(np.isnan(found)), "zeros": _share(found == 0)}
    summary["commonest"] = _share(_commonest(found))
    if len(sizes := abs(values[values != 0])) >= _FEWEST_VALUES:
        summary |= {"sizes": _quantiles(sizes, _SIZE_LEVELS), "whole": not (sizes % 1).any()}
        if not name.endswith(f"({_LARGEST})"):  # It is 1 in nearly every image.
            summary["values"] = _quantiles(values, _VALUE_LEVELS)
    return summary


def _commonest(found: np.ndarray) -> np.ndarray:
    """Which rows have the commonest number."""
    values, counts = np.unique(found[np.isfinite(found)], return_counts=True)
    return found == (values[counts.argmax()] if len(values) else np.nan)


def _share(flags: np.ndarray) -> float:
    return round(float(flags.mean()), 6)


def _hashed(text: str) -> int:
    """So short that many texts share it."""
    return zlib.crc32(text.encode(errors="replace")) % 2**16


def _quantiles(values: np.ndarray, levels: Sequence[float]) -> list[float]:
    """Rounded to about two digits, and the ends outwards, so that no row's value is stored."""
    found = np.quantile(values, levels)
    scales = np.minimum(abs(found), np.ptp(found) or np.inf)
    steps = 10 ** (np.floor(np.log10(scales.clip(min=1e-300))) - 1)
    counts = (found / steps).round()
    counts[[0, -1]] += np.array([-1, 1]) * (found[[0, -1]] != 0)
    return sorted(float(f"{value:.15g}") for value in counts * steps)


def _lacking(found: np.ndarray, usual: Summary, rows: int, seen: int) -> str | None:
    """Gaps, a constant or unknown categories, in a batch of `rows` after a run with `seen` rows."""
    if found.dtype == object:
        rare = set(usual["rare"])
        is_unknown = np.array([bool(text) and _hashed(text) not in rare for text in found])
        examples = ", ".join(repr(text) for text, _ in Counter(found[is_unknown]).most_common(3))
        kinds = [("gaps", found == "", "is empty")]
        kinds += [("unknown", is_unknown, f"has unknown values, such as {examples},")]
    else:
        kinds = [("gaps", np.isnan(found), "is empty"), ("zeros", found == 0, "is 0")]
        kinds += [("commonest", _commonest(found), "has one value")]
    for kind, flags, words in kinds:
        share, before = flags.mean(), usual.get(kind, 1.0)
        count = round(share * rows)
        # A filter may pick such rows out of more data than the run had, but not out of far more.
        picked = 30 * before * seen
        if kind in ("zeros", "commonest"):  # They are ordinary values, so a class may have many.
            is_odd = share > 0.9 and count >= 2 * _FEWEST_ODD + picked
        elif kind == "gaps" and share == 1:
            is_odd = count >= _FEWEST_ODD + picked / 10
        else:
            is_odd = _are_many(count, rows, rows) and count >= _FEWEST_ODD + picked
        if is_odd and (share >= 10 * before or (kind == "gaps" and share == 1)):
            return f"{words} in {share:.0%} of these rows, far more than in the run"
    return None


def _swapped(deciles: dict[str, np.ndarray], usuals: dict[str, Summary]) -> Iterator[str]:
    """Pairs of columns that have left their own middle, and have taken on each other's spread."""
    before = {name: np.array(usuals[name]["values"][1:-1]) for name in deciles}
    moved = [name for name, (low, _, high) in before.items() if not low <= deciles[name][1] <= high]

    def fits(name: str, other: str) -> bool:
        return bool(abs(deciles[name] - before[other]).max() < np.ptp(before[other]) / 5)

    for one, other in combinations(moved[:_MOST_COLUMNS], 2):
        if fits(one, other) and fits(other, one):
            yield f"{one} has the values of {other}, which has those of {one}"


def _are_many(odd: float, among: int, rows: int) -> bool:
    """Most rows of a small batch, or a third of those that have a value in a large one."""
    return odd > rows / 2 or odd >= max(_PLENTY, among / 3)


def _displaced(found: np.ndarray, usual: Summary, units: int, is_grouped: bool) -> str | None:
    """Numbers in other units, or those of another column."""
    if not {"values", "sizes"} & usual.keys():
        return None
    values = found[np.isfinite(found) & (found != 0)]
    if len(values) == 0:
        return None
    reaches = _reaches(values, usual, units)
    # The end of a sorted table lies beyond the range of any smaller one, so it gets more room.
    steps = np.diff(values)
    is_sorted = (steps >= 0).all() or (steps <= 0).all()
    tests = _REACHES[:-1] if is_grouped else _REACHES  # A whole new group may lie just beyond it.
    for reach, fewest in tests[:1] if is_sorted else tests:
        odd = values[reaches > reach]
        # Rows of one patient share their values, so near the range only distinct values count.
        enough = len(np.unique(odd)) >= fewest or (reach > 1 and len(odd) >= _PLENTY)
        if enough and _are_many(len(odd), len(values), len(found)):
            break
    else:
        odd = values
        if "sizes" not in usual or not _is_rescaled(abs(values), usual, units, is_sorted):
            return None
    low, *_, high = usual["values" if "values" in usual else "sizes"]
    typical = f", mostly around {usual['values'][2]:.6g}" if "values" in usual else ""
    return (
        f"has values around {np.sort(odd)[len(odd) // 2]:.6g}, and in the run they were from "
        f"{low:.6g} to {high:.6g}{typical}"
    )


def _reaches(values: np.ndarray, usual: Summary, units: int) -> np.ndarray:
    """How far each value lies beyond the run's range, in lengths of the tail on that side.

    A tail reaches from a decile to the end. The scales are logarithmic far out, where a heavy tail
    is about as long as a light one.
    """

    def beyond(found: np.ndarray, marks: np.ndarray, least: float) -> np.ndarray:
        low, first, _, last, high = marks
        least = max(least, (high - low) * max(0.15, 10 / units))
        below, above = max(first - low, least), max(high - last, least)
        return np.maximum((low - found) / below, (found - high) / above)

    reaches = np.zeros(len(values))
    if "values" in usual:
        low, first, centre, last, high = marks = np.array(usual["values"])
        width = (last - first or high - low) / 3 or 1.0
        tamed, marks = (np.arcsinh((x - centre) / width) for x in (values, marks))
        reaches = beyond(tamed, marks, 0.1)
    if "sizes" in usual:
        marks = np.interp(_VALUE_LEVELS, _SIZE_LEVELS, np.log(usual["sizes"]))
        reaches = np.maximum(reaches, beyond(np.log(abs(values)), marks, math.log(2)))
    return reaches


def _is_rescaled(sizes: np.ndarray, usual: Summary, units: int, is_sorted: bool) -> bool:
    """Whether sizes that overlap the run's have moved in a way that no slice of its tail could."""
    marks, levels = np.array(usual["sizes"]), np.array(_SIZE_LEVELS)
    low, middle, high = np.quantile(sizes, [0.05, 0.5, 0.95])
    factor = middle / marks[len(marks) // 2]
    if len(np.unique(sizes)) < 10:
        return False
    if usual["whole"] and factor < 0.2 and (sizes % 1 > 0).mean() > 0.5:
        return True
    # A slice of a tail in which the run had r rows has about one row in r beyond the run's range.
    if factor > 1:
        outside, tail = sizes > marks[-1], 1 - levels[marks > low].min(initial=1)
    else:
        outside, tail = sizes < marks[0], levels[marks < high].max(initial=0)
    excess = outside.mean() * tail * units * (1 - usual["gaps"] - usual["zeros"])
    is_far, is_most = abs(math.log(factor)) >= math.log(_UNIT_FACTOR), outside.mean() > 0.5
    if is_far and outside.sum() >= 50 and not is_sorted:
        return True
    return (is_far or is_most) and outside.sum() >= (_FEWEST_ODD if is_far else 30) and excess >= 12
