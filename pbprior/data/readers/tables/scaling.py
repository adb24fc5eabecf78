"""Standardising columns of numbers, with statistics from the leading slice."""

from dataclasses import dataclass

import numpy as np

_LARGEST = 6.0


@dataclass(frozen=True)
class Scaling:
    """(asinh((x − centre)/width) − mean)/std, clipped. The asinh tames heavy tails."""

    centre: float
    width: float
    mean: float
    std: float

    @classmethod
    def fitted(cls, values: np.ndarray) -> "Scaling":
        """`values` holds at least one number, and no NaN."""
        centre = float(np.median(values))
        width = float(np.abs(values - centre).mean()) or 1.0
        tamed = np.arcsinh((values - centre) / width)
        return cls(centre, width, float(tamed.mean()), float(tamed.std()) or 1.0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """A NaN becomes the median."""
        tamed = np.arcsinh((values - self.centre) / self.width)
        tamed[np.isnan(tamed)] = 0
        return ((tamed - self.mean) / self.std).clip(-_LARGEST, _LARGEST)
