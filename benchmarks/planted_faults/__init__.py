"""The known ways to print a false bound. `pytest --fault NAME` runs tests with one planted."""

from benchmarks.planted_faults import checks, counts, leaks, monitors, payments, rows
from benchmarks.planted_faults.planting import FAULTS, Fault

__all__ = ["FAULTS", "Fault", "checks", "counts", "leaks", "monitors", "payments", "rows"]
