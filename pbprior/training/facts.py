"""The part of a certificate that no posterior changes, and the data files that it describes."""

import hashlib
import json
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from pbprior.base import files
from pbprior.base.tensors import serialise
from pbprior.certificate.issuing import recorded_tuning
from pbprior.data.module import SplitDataModule
from pbprior.data.profile import profile_of
from pbprior.networks.factory import signature
from pbprior.training.run import Run
from pbprior.training.sgd_run import Trained

_OWN_CODE = (
    "your model and recipe read these examples only from the batches and loaders that pbprior "
    "gives them, and hold nothing that was computed from them beforehand, such as class weights "
    "or the memory of an earlier run."
)


def data_files(data: SplitDataModule) -> dict[str, bytes]:
    """What export and predict need, so that they work without the data."""
    record: dict[str, Any] = {"classes": data.loaded.classes, "inputs": data.input_spec}
    record |= data.loaded.preprocessing
    if data.risk.kind != "error":
        record["risk"] = data.risk.facts
    record["examples"] = len(data.units)  # A built-in network may size itself by it.
    record["profile"] = profile_of(data.examples, record, len(data.units))
    return {
        files.PREPROCESSING: json.dumps(record, indent=2, allow_nan=False).encode(),
        files.FINGERPRINTS: serialise(data.fingerprints),
    }


def facts_of(
    run: Run, prior: str, sgd: Trained | None, stored: dict[str, bytes], notes: Sequence[str] = ()
) -> dict[str, Any]:
    """`prior` names its kind, and `stored` has the `data_files`. A posterior needs `sgd`."""
    settings, data = run.settings, run.data
    own_code = [_OWN_CODE] if run.has_users_code else []
    hashes = {
        "preprocessing_sha256": hashlib.sha256(stored[files.PREPROCESSING]).hexdigest(),
        "fingerprints_sha256": hashlib.sha256(stored[files.FINGERPRINTS]).hexdigest(),
    }
    return {
        "delta": settings.delta,
        "m": data.m,
        "assumptions": (*data.assumptions, *own_code, *run.assumptions),
        "warnings": tuple(dict.fromkeys([*data.loaded.warnings, *run.notes, *notes])),
        "risk": data.risk.facts,
        "prior": prior,
        "random_parameters": tuple(run.layout.shapes) if sgd else (),
        "data": data.describe(run.ks) | hashes,
        "sgd": sgd and _about_sgd(run, sgd),
        "seeds": {"seed_everything": settings.seed, "split_seed": data.split_seed},
        "split_order": data.split_order,
        "versions": {name: version(name) for name in ("pbprior", "torch", "lightning")},
        "pretrained": settings.pretrained,
        "family_size": settings.family_size,
        "tuning": _tuning(run),
        "headline": settings.leads_with,
    }


def _about_sgd(run: Run, sgd: Trained) -> dict[str, Any]:
    solution = run.network_with(sgd.weights)
    return {
        "epochs": sgd.epochs,
        "training_error": sgd.training_error,
        "sha256": hashlib.sha256(serialise(sgd.weights)).hexdigest(),
        "has_buffers": any(True for _ in solution.buffers()),
        "signature": signature(solution, run.data.input_spec),
    }


def _tuning(run: Run) -> str | None:
    settings, source = run.settings, run.data.loaded
    counted = run.data.order.numpy()[run.data.prior_size(run.ks[0]) :]
    labels = source.train.labels.numpy()
    return recorded_tuning(settings.tuning, settings.family_size, source.name, labels, counted)
