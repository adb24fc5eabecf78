"""What `monitor` found: its sentences, and the picture of the evidence over time."""

import io
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pbprior.base.errors import one_line, require
from pbprior.base.files import write_whole
from pbprior.bounds.claims import Claim
from pbprior.bounds.monitoring import Watch
from pbprior.certificate.gate import doubts, name_of, shipped, statement
from pbprior.certificate.records import Record
from pbprior.report import sentences
from pbprior.report.numbers import chance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTED = 5
_DRAWN = 6
_POINTS = 1500


@dataclass(frozen=True, repr=False)
class Monitoring:
    """Whether a log of so many `rows` breaks a promise of the `certificate`.

    Attributes:
        delta: The chance of ever raising a false alarm.
        lines: Each row's line, if the log is a file.
        watches: The claims that were watched, each with its evidence.
        unwatched: Each other claim, with the reason.
    """

    certificate: Record
    delta: float
    rows: int
    lines: Any = None
    watches: list[Watch] = field(default_factory=list)
    unwatched: list[tuple[Claim, str]] = field(default_factory=list)

    @property
    def alarms(self) -> list[Watch]:
        """The broken claims, the earliest first."""
        return sorted((watch for watch in self.watches if watch.row), key=lambda w: w.row or 0)

    @property
    def broken(self) -> bool:
        return bool(self.alarms)

    @property
    def row(self) -> int | None:
        """The row that raised the first alarm, counted from 1. The change came earlier."""
        return self.alarms[0].row if self.broken else None

    @property
    def claim(self) -> Claim | None:
        """The claim that broke first."""
        return self.alarms[0].claim if self.broken else None

    def __repr__(self) -> str:
        record = self.certificate
        claims = len(self.watches) + len(self.unwatched)
        lines = [
            f"Watched {len(self.watches):,} of {claims:,} claims about "
            f"{sentences.classifier(record, shipped(record))}, on {self.rows:,} rows."
            if self.rows
            else "The log has no rows yet."
        ]
        for reason in dict.fromkeys(reason for _, reason in self.unwatched):
            names = [name_of(claim) for claim, its in self.unwatched if its == reason]
            lines.append(f"Not watched, since {reason}: {', '.join(_some(names))}.")
        if record.data["group"]:
            lines.append("The last group is not counted until another begins.")
        lines += [f"Warning: {doubt}" for doubt in doubts(record)]
        alarms = [f"{self._place(watch.row)}: {statement(watch.claim)}" for watch in self.alarms]
        if alarms[1:]:
            lines += ["Also broken:", *(f"  - {alarm}" for alarm in _some(alarms[1:]))]
        verdict = "No alarm so far. That does not prove that the promise holds."
        if alarms:
            verdict = (
                f"The promise is broken at {alarms[0]}. While the claims hold, the chance of ever "
                f"raising an alarm is at most {chance(self.delta)}, provided that the "
                f"{'groups' if record.data['group'] else 'rows'} are independent, and that "
                "neither the answers nor the labels decided which were logged, or in what order."
            )
        return "\n".join(map(one_line, [*lines, "", verdict]))

    def _place(self, row: Any) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row - 1]:,})"
        return f"row {row:,}{line}"

    def figure(self) -> "Figure":
        """The evidence against each claim. Those nearest to an alarm are named."""
        from matplotlib.figure import Figure  # Slow to import.

        figure = Figure(figsize=(7, 4.4), layout="constrained")
        axes = figure.subplots()
        watches = [watch for watch in self.watches if len(watch.rows)]
        watches.sort(key=lambda watch: (watch.row or np.inf, -watch.evidence[-1]))
        for rank, watch in enumerate(watches[:200]):
            # Each point is the highest of its stretch, so that no alarm falls between two.
            starts = np.arange(0, len(watch.rows), -(-len(watch.rows) // _POINTS))
            points = watch.rows[starts], np.maximum.reduceat(watch.evidence, starts).clip(max=1e9)
            if rank < _DRAWN:
                label = textwrap.fill(one_line(statement(watch.claim))[:120], 40)
                axes.plot(*points, lw=1.2, label=label, zorder=3 - rank / _DRAWN)
            else:
                axes.plot(*points, lw=0.5, color="0.8", zorder=1)
        axes.axhline(1, color="black", lw=1, ls="--", label="alarm")
        if self.row:
            axes.plot(self.row, 1, "o", color="black", zorder=4)
        axes.set_yscale("log")
        axes.set(xlim=(0, max(1, self.rows)), ylim=(max(1e-9, axes.get_ylim()[0]), 1e3))
        axes.set(xlabel="row of the log", ylabel="evidence against the claim")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.spines[["top", "right"]].set_visible(False)
        no_alarm = "No alarm so far, which is no proof of the promise"
        axes.set_title(f"The promise is broken at row {self.row:,}" if self.row else no_alarm)
        legend = figure.legend(loc="outside lower center", ncols=2, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        return figure

    def draw(self, path: str | Path) -> None:
        """Writes the figure, in the place of the last look's."""
        path, file = Path(path).expanduser(), io.BytesIO()
        kind = path.suffix[1:].lower()
        require(
            kind in ("png", "pdf", "svg"), f"{path} is no picture. End it in .png, .pdf or .svg."
        )
        self.figure().savefig(file, format=kind, dpi=130)
        write_whole(path, file.getvalue())


def _some(items: list[str]) -> list[str]:
    more = len(items) - _LISTED
    return items[:_LISTED] + [f"and {more:,} more"] * (more > 0)
