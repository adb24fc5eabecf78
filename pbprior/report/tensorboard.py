"""The certificate in TensorBoard. The stages write their own training curves beside it.

Each `writer` is a SummaryWriter, which the caller imports from torch.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pbprior.certificate.records import AnyRow, RunRecord
from pbprior.report import sentences, tables, text


def by_k(row: AnyRow, ks: Sequence[float], limit: float) -> tuple[dict[str, float], int]:
    """The row's metrics, and the step that stands for its k."""
    scale = _steps_per_unit(ks)
    named = {f"by_k_times_{scale}/{name}": value for name, value in _scalars(row, limit).items()}
    return named, round(row.k * scale)


def write_row(row: AnyRow, ks: Sequence[float], limit: float, writer: Any) -> None:
    metrics, step = by_k(row, ks, limit)
    for name, value in metrics.items():
        writer.add_scalar(name, value, step)
    writer.flush()


def write_settings(certificate: RunRecord, settings: Mapping[str, Any], writer: Any) -> None:
    """One line of the HParams table, which compares the runs under one folder."""
    best = _scalars(certificate.best, certificate.risk["limit"]) | {"k": certificate.best.k}
    writer.add_hparams(
        {name: _hyperparameter(value) for name, value in settings.items()},
        {f"best/{name}": value for name, value in best.items()},
        run_name=".",
    )


def _hyperparameter(value: Any) -> Any:
    """TensorBoard stores numbers as floats, so a larger integer becomes text."""
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)
    return value if is_number else str(value)


def write(certificate: RunRecord, png: Path | None, writer: Any) -> None:
    """The charts against k, the figure, and the certificate's text."""
    scale = _steps_per_unit([row.k for row in certificate.rows])
    group = f"by_k_times_{scale}"
    # Margin charts are not smoothed, so they show the true minimum over k.
    charts = {
        f"{title}, against k × {scale}": ["Margin", [f"{group}/{name}" for name in names]]
        for title, names in _charts(certificate).items()
    }
    writer.add_custom_scalars({"Certificate": charts})
    if png:
        with Image.open(png) as image:
            writer.add_image("bound_versus_k", np.asarray(image.convert("RGB")), dataformats="HWC")
    paragraphs = [
        text.markdown_text(sentences.guarantee(certificate)),
        text.markdown_table(*tables.by_k(certificate)),
        *map(text.markdown_text, text.run_notes(certificate)),
    ]
    writer.add_text("certificate", "\n\n".join(paragraphs))


def _steps_per_unit(ks: Sequence[float]) -> int:
    """Steps are integers, so k is scaled until each value is one."""
    scales = (10**digits for digits in range(2, 9))
    return next((s for s in scales if all(abs(k * s - round(k * s)) < 1e-6 for k in ks)), 10**9)


def _scalars(row: AnyRow, limit: float) -> dict[str, float]:
    """Losses are in the label's units."""
    losses = {
        "bound": row.bound,
        "empirical_risk": row.empirical_risk,
        "monte_carlo_slack": row.empirical_risk_upper - row.empirical_risk,
        "complexity_slack": row.bound - row.empirical_risk_upper,
        "holdout_bound": row.holdout_bound,
        "test_error": row.test_error,
    }
    scalars = {name: share and limit * share for name, share in losses.items()} | {
        "kl": row.kl,
        "distance_to_sgd": row.distance_to_sgd,
        "prior_distance_to_sgd": row.prior_distance_to_sgd,
    }
    return {name: value for name, value in scalars.items() if value is not None}


def _charts(certificate: RunRecord) -> dict[str, tuple[str, str, str]]:
    """Each chart's line, and the lower and upper edge of its band."""
    charts = {"Bound, shaded down to the measured error": ("bound", "empirical_risk", "bound")}
    if certificate.best.test_error is not None:
        charts["Test error, shaded up to the bound"] = ("test_error", "test_error", "bound")
    return charts
