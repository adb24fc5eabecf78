"""What a check found wrong, what it confirmed, and what it could not know."""

import math
from dataclasses import dataclass, field

from pbprior.base.errors import require
from pbprior.certificate.records import Record

# Above the safety margins of `bounds`, and above the differences between libraries' logarithms.
ROUNDING = 1e-9


@dataclass
class Findings:
    certificate: Record
    faults: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    trusted: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What `verify` normally checks, and could not here."""

    def expect(self, holds: bool, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def same(self, name: str, stored: float, found: float, slack: float = 0.0) -> None:
        self.expect(
            math.isclose(stored, found, rel_tol=ROUNDING, abs_tol=slack),
            f"{name} is {stored:.12g}, and the evidence gives {found:.12g}.",
        )

    def require_none(self, file: str) -> None:
        listed = "".join(f"\n  - {fault}" for fault in self.faults)
        require(
            not self.faults,
            f"{file} does not hold up:{listed}\nDo not trust it. Ask for the original files.",
        )
