"""From fitted columns to a network's inputs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pbprior.data.examples import Examples
from pbprior.data.tables import dates
from pbprior.data.tables.columns import Column, category_names, checked_numbers, numbers_in, scaled


class Encoded(Examples):
    """Categories are spread over their inputs a batch at a time. Every label is 0.

    Args:
        parts: For each column or flag: its values, and the input that each of them goes to.
        identities: For each column, its numbers or the places of its categories.
        texts: For each column of categories, by its place: its distinct cells, and each row's.
    """

    def __init__(
        self,
        parts: Sequence[tuple[np.ndarray, np.ndarray | int]],
        width: int,
        identities: np.ndarray,
        texts: dict[int, tuple[list[str], np.ndarray]],
    ) -> None:
        self.texts = texts
        rows = identities.shape[1]
        self.width, self.labels = width, torch.zeros(rows, dtype=torch.long)
        self.identities = torch.from_numpy(identities).T
        self.values = _side_by_side([found for found, _ in parts], np.float32)
        self.places = None
        if width > len(parts):
            self.places = _side_by_side([np.broadcast_to(to, rows) for _, to in parts], np.int32)

    def inputs(self, positions: Tensor) -> Tensor:
        found = self.values.index_select(0, positions)
        if self.places is None:
            return found
        places = self.places.index_select(0, positions).long()
        return found.new_zeros(len(found), self.width).scatter_(1, places, found)

    def identity(self, positions: Tensor) -> Tensor:
        return self.identities[positions]

    def raw(self, positions: Tensor) -> tuple[Tensor, ...]:
        """Numbers with NaN for a gap, and each text as a row of code points."""
        numbers = self.identities[positions]
        found = list(numbers.where(numbers < np.finfo(float).max, np.nan).unbind(1))
        for place, (distinct, codes) in self.texts.items():
            texts = np.array([distinct[code] for code in codes[positions.numpy()]])
            found[place] = torch.from_numpy(texts.view(np.int32).reshape(len(texts), -1))
        return tuple(found)


def _side_by_side(columns: Sequence[np.ndarray], dtype: type) -> Tensor:
    return torch.from_numpy(np.array(columns, dtype=dtype).T.copy())


def encode(
    frame: pd.DataFrame,
    columns: Sequence[Column],
    decimal: str,
    date_order: str | None = None,
    checked: bool = False,
) -> Encoded:
    """`checked` rows are those that `columns.fit` has accepted."""
    parts: list[tuple[np.ndarray, np.ndarray | int]] = []
    identities, width, texts = np.empty((len(columns), len(frame))), 0, {}
    for place, (column, identity) in enumerate(zip(columns, identities, strict=True)):
        series = frame[column["name"]]
        if "categories" in column:
            codes, names, written = category_names(series, decimal, column)
            texts[place] = written, codes.astype(np.int32)
            found = pd.Index(column["categories"]).get_indexer(names)[codes]
            parts.append((found >= 0, (width + found.clip(0)).astype(np.int32)))
            width += len(column["categories"])
        else:
            found = (
                numbers_in(series, column, decimal)[0]
                if checked
                else numbers(series, column, decimal, date_order)
            )
            parts.append((scaled(found, **column["scaling"]).astype(np.float32), width))
            parts += [(np.isnan(found), width + 1)] if column["flag_missing"] else []
            width += 1 + column["flag_missing"]
        # One spelling for zero, and a number in place of NaN.
        np.fmin(found + 0.0, np.finfo(float).max, out=identity)
    return Encoded(parts, width, identities, texts)


def numbers(
    series: pd.Series, column: Column, decimal: str, date_order: str | None = None
) -> np.ndarray:
    if "date" in column:
        column = column | {"date": dates.order_of(series, column["date"], declared=date_order)}
    return checked_numbers(series, column, decimal)
