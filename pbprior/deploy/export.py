"""`pbprior.export`: one network of a run, with the certificate of exactly its weights."""

import copy
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import nn

from pbprior.bounds.network_certificate import NetworkCertificate
from pbprior.caveats import caveat, collecting
from pbprior.checks.architecture import require_deterministic, require_storable
from pbprior.checks.probing import probe
from pbprior.checks.signature import signature
from pbprior.data import new_inputs
from pbprior.data.examples import Examples
from pbprior.data.fingerprints import require_fresh
from pbprior.data.module import SplitDataModule
from pbprior.data.reading import Reading
from pbprior.data.sources import IN_MEMORY
from pbprior.deploy import program
from pbprior.deploy.candidates import certify_fixed
from pbprior.errors import PBPriorError, require
from pbprior.files import CERTIFICATE, NETWORK, PARTIAL, PREPROCESSING, PROGRAM, REPORT, WEIGHTS
from pbprior.inputs import example_like
from pbprior.networks.building import spec_for, stored_network
from pbprior.report import page
from pbprior.run_folder import RunFolder, serialise

Choice = Literal["best", "drawn", "prior", "sgd"]


def export(
    run_dir: str | Path,
    output: str | Path,
    classifier: Choice | nn.Module = "best",
    *,
    model: nn.Module | None = None,
    unlabelled: Any = None,
    progress: bool = True,
) -> NetworkCertificate:
    """Write one network, and its certificate, to the new folder `output`.

    Args:
        run_dir: A finished run.
        output: A new folder.
        classifier: "drawn" is the run's one draw from the posterior, "prior" the prior's mean,
            and "best" whichever of those has the lower bound. "sgd" is w_T. Your own trained
            network may stand here too, if it takes the same inputs as the run's.
        model: An instance of the run's network class, if that is your own. It is left unchanged.
        unlabelled: For "sgd" or your own network, new inputs from the same distribution: a file,
            a folder, an array, or "test" for the inputs of the run's test split.
        progress: Show progress bars.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    run = RunFolder(Path(run_dir).expanduser())
    spec = run.config()["network"]
    architecture = stored_network(spec, run.preprocessing()) if model is None else model
    if isinstance(classifier, nn.Module):
        spec = spec_for(classifier)
    destination = Path(output).expanduser()
    return export_network(
        run,
        destination,
        classifier,
        architecture,
        spec,
        unlabelled,
        Reading(show_progress=progress),
    )


def export_network(
    run: RunFolder,
    output: Path,
    classifier: Choice | nn.Module,
    architecture: nn.Module,
    spec: Mapping[str, Any],
    unlabelled: Any,
    reading: Reading,
) -> NetworkCertificate:
    """`architecture` is the run's network, and `spec` says how to build the exported one."""
    destination = RunFolder(output)
    _require_free(destination)
    stored, preprocessing = run.certificate(), run.preprocessing()
    deployable = stored.deployable
    if deployable is None:
        raise PBPriorError(f"{run.path} certifies no single network. Run pbprior fit again.")
    origin: Any = "own" if isinstance(classifier, nn.Module) else classifier
    require(
        isinstance(classifier, nn.Module) or classifier in ("best", "drawn", "prior", "sgd"),
        f"classifier is {origin!r}. Give best, drawn, prior, sgd, or a network.",
    )
    is_fixed = origin in ("sgd", "own")
    require(
        is_fixed == (unlabelled is not None),
        "The SGD solution and your own network are certified on unlabelled inputs, and only they. "
        "Give both --classifier sgd (or --fixed.weights) and --unlabelled, or neither.",
    )
    with collecting() as warnings:
        for warning in stored.warnings:
            caveat(warning)
        network = copy.deepcopy(architecture).cpu()
        # The run may be older than these checks, or may have had another instance.
        if signature(network, preprocessing["inputs"]):  # Unless it rejects made-up inputs.
            require_storable(architecture, example_like(preprocessing["inputs"], rows=16))

        disagreement = facts = None
        if is_fixed:
            if isinstance(classifier, nn.Module):
                fixed = copy.deepcopy(classifier).cpu()
            else:
                fixed = run.load_sgd(stored, copy.deepcopy(network))
            name, inputs = _unlabelled(unlabelled, run, preprocessing, reading)
            facts = require_fresh(inputs, run.fingerprints(stored), name)
            require_deterministic(fixed, inputs, len(preprocessing["classes"]))
            if isinstance(classifier, nn.Module):
                require_storable(classifier, probe(inputs), fixed=True)
            disagreement = certify_fixed(
                fixed, network, inputs, deployable, run, reading.show_progress
            )
            measured, network = disagreement.reference, fixed
        else:
            measured = deployable.best(None if origin == "best" else origin)
            origin, network = measured.origin, run.load_candidate(measured, network)

        weights, traced = (
            serialise(network.state_dict()),
            program.serialised(network, preprocessing),
        )
    _require_free(destination, weights)
    weights_sha256 = hashlib.sha256(weights).hexdigest()
    certificate = NetworkCertificate(
        origin, weights_sha256, measured, disagreement, facts, stored, tuple(warnings)
    )
    files = {
        WEIGHTS: weights,  # First, so that it identifies an export that was killed.
        PROGRAM: traced,
        NETWORK: json.dumps(
            {**spec, "signature": signature(network, preprocessing["inputs"])}, indent=2
        ).encode(),
        PREPROCESSING: run.read(PREPROCESSING),
        REPORT: page.for_network(certificate).encode(),
        CERTIFICATE: certificate.to_json().encode(),  # Last, so that it marks a whole export.
    }
    for name, content in files.items():
        if content is not None:
            destination.write(name, content)
    return certificate


def _require_free(folder: RunFolder, weights: bytes | None = None) -> None:
    """It is new, or holds what a killed export of these weights left."""
    ours = {WEIGHTS, PROGRAM, NETWORK, PREPROCESSING, REPORT}
    found = {path.name for path in folder.path.glob("*")} - {
        n + PARTIAL for n in (*ours, CERTIFICATE)
    }
    if WEIGHTS in found and found <= ours and weights in (None, folder.read(WEIGHTS)):
        return
    if found or not folder.path.is_dir():
        folder.require_unused("--output")


def _unlabelled(
    given: Any, run: RunFolder, preprocessing: dict[str, Any], reading: Reading
) -> tuple[str, Examples]:
    if isinstance(given, str) and given == "test":
        options = run.config()["data"]
        require(
            options.get("source") != IN_MEMORY,
            "A run keeps no data that was passed in from Python. Give the inputs as unlabelled.",
        )
        source = SplitDataModule.from_config(options).load(show_progress=reading.show_progress)
        if source.test is None:
            raise PBPriorError(f"{source.name} has no test split. Give --unlabelled a path.")
        return f"the test split of {source.name}", source.test
    if isinstance(given, str | Path):
        path = Path(given).expanduser()
        return path.name, new_inputs.read(path, preprocessing, reading)[0]
    return "the given array", new_inputs.from_memory(given, preprocessing)
