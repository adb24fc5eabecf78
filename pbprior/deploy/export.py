"""`pbprior export` and `pbprior.export`: one network of a run, with its own certificate."""

import copy
import hashlib
import json
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from pbprior.base import files
from pbprior.base.errors import PBPriorError, collecting, note, require
from pbprior.bounds.deployable import Candidate, Disagreement
from pbprior.bounds.risks import stored_risk
from pbprior.certificate.issuing import export_headline, lasting, served_files, with_warnings
from pbprior.certificate.records import FORMAT, Conversion, ExportRecord, RunRecord, UnlabelledFacts
from pbprior.data import profile
from pbprior.data.examples import Conformed, Examples
from pbprior.data.fingerprints import require_fresh
from pbprior.data.module import SplitDataModule
from pbprior.data.readers import new_inputs
from pbprior.data.reading import Reading
from pbprior.deploy import program
from pbprior.deploy.runtime import Raw, require_installed, without_backbone
from pbprior.deploy.served import Served, shown_names
from pbprior.networks.checks import require_deterministic, require_storable
from pbprior.networks.checks.probes import probe
from pbprior.networks.factory import (
    accepted,
    outline,
    signature,
    spec_for,
    stored_network,
    with_weights,
)
from pbprior.networks.forward import scored_answers
from pbprior.networks.preparation import prepared
from pbprior.report import figures, page
from pbprior.report.certificate import NetworkCertificate
from pbprior.run_folder import RunFolder, serialise
from pbprior.settings import IN_MEMORY
from pbprior.stored_data import plain_images, relocation, stored_data
from pbprior.training.trainers import Trainers

Choice = Literal["best", "drawn", "prior", "sgd"]
Format = Literal["torch", "onnx", "onnx-int8"]
_FILES = (*files.EXPORTED, files.REPORT)


def export(
    run_dir: str | Path,
    output: str | Path,
    classifier: Choice | nn.Module = "best",
    *,
    model: Any = None,
    unlabelled: Any = None,
    format: Format = "torch",
    dataset: Any = None,
    collate_fn: Any = None,
    progress: bool = True,
) -> NetworkCertificate:
    """Write one network, and its certificate, to the new folder `output`.

    Args:
        run_dir: A finished run.
        output: A new folder.
        classifier: "drawn" is the run's one draw from the posterior, "prior" the prior's mean,
            and "best" whichever of those has the lower bound. "sgd" is w_T. Your own trained
            network may stand here too, if it takes the same inputs as the run's.
        model: The run's network, if its class is your own: an instance, which is left unchanged,
            the class, or a function that builds one.
        unlabelled: For "sgd" or your own network, new inputs from the same distribution: a file,
            a folder, an array, or "test" for the inputs of the run's test split.
        format: "onnx" or "onnx-int8" writes model.onnx in place of model.pt2. It goes from raw
            inputs to the decision. The certificate is for that file, and its errors are recounted.
        dataset: For ONNX, the run's data, if it was given in Python or has moved. If `certify`
            had an array for `group` or `by`, give a SplitDataModule with those.
        collate_fn: Makes batches of the items of `dataset` and `unlabelled`, as in `certify`.
        progress: Show progress bars.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    run, reading = RunFolder(Path(run_dir).expanduser()), Reading(show_progress=progress)
    spec = run.config()["network"]
    preprocessing = run.preprocessing()
    if isinstance(model, nn.Module):  # Not a copy, since the checks look for links to the original.
        network = prepared(model, preprocessing["inputs"], run.record.risk)
    else:
        network = stored_network(spec, preprocessing, model)
    if isinstance(classifier, nn.Module):
        classifier = prepared(classifier, preprocessing["inputs"], run.record.risk)
        spec = spec_for(classifier)
    destination = Path(output).expanduser()
    terms = classifier, network, spec, unlabelled, reading, format, dataset, collate_fn
    return NetworkCertificate.of(_export(run, destination, *terms))


def export_from_files(
    *,
    run_dir: str,
    output: str | None,
    classifier: Choice,
    format: Format,
    unlabelled: str | None,
    network: str | None,
    fixed: Mapping[str, Any],
    data: Mapping[str, Any],
    progress: bool,
) -> tuple[Path, ExportRecord]:
    """`pbprior export`, with the options of that command. Returns the folder and its record."""
    run = RunFolder(Path(run_dir).expanduser())
    preprocessing, spec = run.preprocessing(), run.config()["network"]
    architecture = stored_network(spec, preprocessing, network)
    chosen: Any = classifier
    name: str = classifier
    if fixed["weights"]:
        require(classifier == "best", "Give either --classifier or --fixed.weights, not both.")
        if fixed["network"]:
            spec = {"class_path": fixed["network"], "init_args": fixed["init_args"]}
        own = stored_network(spec, preprocessing, fixed["network"] or network)
        chosen, name = with_weights(own, _read_weights(Path(fixed["weights"]).expanduser())), "own"
    else:
        require(not fixed["network"], "--fixed.network needs its weights, in --fixed.weights.")
    name += "" if format == "torch" else f"-{format}"
    folder = Path(output).expanduser() if output else run.path / f"export-{name}"
    options = dict(data)
    moved = {n: value for n in ("source", "root") if (value := options.pop(n)) is not None}
    reading = Reading(**options, show_progress=progress)
    record = _export(run, folder, chosen, architecture, spec, unlabelled, reading, format, moved)
    return folder, record


def _read_weights(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(path.read_bytes())
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise PBPriorError(
            f"Cannot read {path} as weights. Save the network's state_dict, with safetensors or "
            "with torch.save."
        ) from error


def _export(
    run: RunFolder,
    output: Path,
    classifier: Choice | nn.Module,
    architecture: nn.Module,
    spec: Mapping[str, Any],
    unlabelled: Any,
    reading: Reading,
    form: Format = "torch",
    moved: Any = None,
    collate: Any = None,
) -> ExportRecord:
    """`architecture` is the run's network, and `spec` says how to build the exported one.

    `moved` is for `stored_data`, which a conversion needs. `collate` batches its items, and those
    of `unlabelled`.
    """
    destination = RunFolder(output)
    _require_free(destination)
    stored, preprocessing = run.certificate(), run.preprocessing()
    origin: Any = "own" if isinstance(classifier, nn.Module) else classifier
    _require_possible(stored, classifier, unlabelled, form)
    progress, data = reading.show_progress, None
    if form == "onnx-int8" or (form == "onnx" and unlabelled is None):
        data = _counted_data(run, moved, collate, progress)
    network, gap, facts, rows = copy.deepcopy(architecture).cpu(), None, None, None
    with collecting() as warnings:
        for warning in lasting(stored.warnings):
            note(warning)
        # The run may be older than these checks, or may have had another instance.
        if made_up := accepted(network, preprocessing["inputs"], rows=16):
            require_storable(architecture, made_up[0])
        if unlabelled is None:
            measured = stored.deployable.best(None if origin == "best" else origin)
            origin, network = measured.origin, run.load_candidate(measured, network)
            if converted := _converted(network, run, form, data, measured.k):
                assert data is not None
                measured, rows = converted.recounted(measured, data), data.held_out(measured.k)
        else:
            read = partial(_unlabelled, unlabelled, run, reading, moved, collate)
            name, inputs = read(preprocessing)
            if faults := profile.unfamiliar(inputs, preprocessing):
                raise PBPriorError(
                    f"The inputs in {name} are not like the run's, so no bound follows from them. "
                    f"{faults} Give a random sample of new inputs, in the form of the run's data."
                )
            facts = require_fresh(inputs, run.fingerprints(), name)
            fixed = _fixed(classifier, copy.deepcopy(network), run, inputs)
            if converted := _converted(fixed, run, form, data, stored.rows[-1].k):
                rows = read(without_backbone(preprocessing))[1]
            served = (converted, Raw(rows)) if converted and rows else None
            gap = certify_fixed(fixed, network, inputs, run, progress, served)
            measured, network = gap.reference, fixed
        rule = measured.assessment.rule if measured.assessment else None
        model, conversion = converted.file(rule, rows, progress) if converted else (None, None)
        described = {**spec, "signature": signature(network, preprocessing["inputs"])}
        answering = Served(network, stored_risk(stored.risk, shown_names(preprocessing)), rule)
        written = {
            files.WEIGHTS: serialise(network.state_dict()),
            # The certificate of a conversion is for model.onnx, which has its own threshold.
            files.PROGRAM: None if converted else program.serialised(answering, preprocessing),
            files.ONNX: model,
            files.NETWORK: json.dumps(described, indent=2).encode(),
            files.PREPROCESSING: run.read(files.PREPROCESSING),
        }
    contents = {name: content for name, content in written.items() if content is not None}
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    record = describe(stored, origin, measured, network, warnings, gap, facts, conversion, hashes)
    plot, layers = figures.network_bounds(record), outline(network)
    contents[files.REPORT] = page.report(record, plot, preprocessing, layers)
    _write(destination, contents | {files.CERTIFICATE: record.to_json().encode()})
    return record


def _require_possible(run: RunRecord, classifier: Any, unlabelled: Any, form: Format) -> None:
    require(
        isinstance(classifier, nn.Module) or classifier in get_args(Choice),
        f"classifier is {classifier!r}. Give best, drawn, prior, sgd, or a network.",
    )
    require(form in get_args(Format), f"format is {form!r}. Give torch, onnx or onnx-int8.")
    require_installed(*() if form == "torch" else ("onnx", "onnxscript", "onnxruntime"))
    require(
        (isinstance(classifier, nn.Module) or classifier == "sgd") == (unlabelled is not None),
        "The SGD solution and your own network are certified on unlabelled inputs, and only they. "
        "Give both --classifier sgd (or --fixed.weights) and --unlabelled, or neither.",
    )
    require_exportable(run, "fixed" if unlabelled is not None else classifier)
    require(
        unlabelled is None or run.data["group"] is None,
        "This run has groups, and a bound through unlabelled inputs does not cover those. Export "
        "the prior's or the drawn network, or give predictions on new groups to pbprior evaluate.",
    )
    require(
        unlabelled is None or run.risk["kind"] == "error",
        "A bound through unlabelled inputs covers only the error. Export the prior's or the drawn "
        "network, or give predictions on new examples to pbprior evaluate.",
    )


def _counted_data(run: RunFolder, moved: Any, collate: Any, progress: bool) -> SplitDataModule:
    moved = {} if moved is None else moved
    require(
        not (isinstance(moved, dict) and not moved and run.config()["data"]["source"] == IN_MEMORY),
        "An ONNX file is counted again on the run's data, and a run keeps no data that was passed "
        "in from Python. Give it again: pbprior.export(…, dataset=…), or --data.source FILE.",
    )
    trainers = Trainers({"accelerator": "cpu", "enable_progress_bar": progress})
    return stored_data(run, moved, trainers, as_images=True, collate=collate)


def _converted(
    network: nn.Module, run: RunFolder, form: Format, data: SplitDataModule | None, k: float
) -> Any:
    if form == "torch":
        return None
    from pbprior.deploy.converted import Converted

    prior_set = data.prior_set(k) if data and form == "onnx-int8" else None
    return Converted(network, run.certificate(), run.preprocessing(), prior_set)


def _write(folder: RunFolder, contents: dict[str, bytes]) -> None:
    """The weights come first and the certificate last, so they tell how far an export got."""
    _require_free(folder, contents[files.WEIGHTS])
    for name in set(_FILES) - set(contents):  # A killed export may have had another format.
        (folder.path / name).unlink(missing_ok=True)
    for name, content in contents.items():
        folder.write(name, content)


def certify_fixed(
    fixed: nn.Module,
    architecture: nn.Module,
    unlabelled: Examples,
    run: RunFolder,
    progress: bool,
    converted: tuple[nn.Module, Examples] | None = None,
) -> Disagreement:
    """`converted` is what ships in place of `fixed`, and the same inputs as it takes them."""
    stored, counts = run.certificate(), []
    shipped, inputs = converted or (fixed, unlabelled)
    answers = scored_answers(shipped, inputs, title="fixed network" if progress else None)[0]
    for candidate in stored.deployable.candidates:
        title = f"{candidate.origin} k={candidate.k:.15g}" if progress else None
        theirs = scored_answers(
            run.load_candidate(candidate, architecture), unlabelled, title=title
        )
        counts.append(int((answers != theirs[0]).sum()))
    return stored.accountant.through_disagreement(
        stored.deployable.candidates, counts, len(unlabelled)
    )


def _fixed(classifier: Any, architecture: nn.Module, run: RunFolder, inputs: Examples) -> nn.Module:
    is_own = isinstance(classifier, nn.Module)
    fixed = copy.deepcopy(classifier).cpu() if is_own else run.load_sgd(architecture)
    require_deterministic(fixed, inputs, run.preprocessing()["classes"])
    if is_own:
        require_storable(classifier, probe(inputs), fixed=True)
    return fixed


def _require_free(folder: RunFolder, weights: bytes | None = None) -> None:
    """The folder must be new, or hold only what a killed export of these weights left."""
    found = {path.name for path in folder.path.glob("*")}
    found -= {name + files.PARTIAL for name in (*_FILES, files.CERTIFICATE)}
    unfinished = files.WEIGHTS in found and found <= set(_FILES)
    if unfinished and weights in (None, folder.read(files.WEIGHTS)):
        return
    if found or not folder.path.is_dir():
        files.require_unused(folder.path, "--output")


def _unlabelled(
    given: Any,
    run: RunFolder,
    reading: Reading,
    moved: Any,
    collate: Any,
    preprocessing: dict[str, Any],
) -> tuple[str, Examples]:
    if isinstance(given, str) and given == "test":
        options = run.config()["data"] | relocation(moved)
        require(
            options.get("source") != IN_MEMORY,
            "A run keeps no data that was passed in from Python. Give the inputs as unlabelled.",
        )
        if preprocessing["kind"] == "images" and "backbone" not in preprocessing:
            options |= plain_images(preprocessing)
        source = SplitDataModule.from_config(options).load(show_progress=reading.show_progress)
        if source.test is None:
            raise PBPriorError(f"{source.name} has no test split. Give --unlabelled a path.")
        require(
            source.name != "Fashion-MNIST",
            "The default settings were chosen on Fashion-MNIST's test split, so it is no new "
            "sample. Give --unlabelled a path.",
        )
        return f"the test split of {source.name}", Conformed(source.test, preprocessing["inputs"])
    name = Path(given).name if isinstance(given, str | Path) else "the given array"
    return name, new_inputs.read(given, preprocessing, reading, collate)[0]


def require_exportable(run: RunRecord, kind: str) -> None:
    named = run.deployable.named
    require(
        named is None or (named != "gibbs" and kind in ("best", named)),
        f"This run gave all of δ to the {named} classifier, so no other can be exported. Run fit "
        "again without --certify or a target.",
    )


def describe(
    run: RunRecord,
    origin: Any,
    measured: Candidate,
    network: nn.Module,
    warnings: Sequence[str] | None = None,
    gap: Disagreement | None = None,
    unlabelled: UnlabelledFacts | None = None,
    conversion: Conversion | None = None,
    files: dict[str, str] | None = None,
) -> ExportRecord:
    record = ExportRecord(
        format=FORMAT,
        **export_headline(run, origin, measured, gap, conversion),
        warnings=tuple(lasting(run.warnings) if warnings is None else warnings),
        doubts=run.doubts,
        origin=origin,
        weights_sha256=hashlib.sha256(serialise(network.state_dict())).hexdigest(),
        measured=measured,
        disagreement=gap,
        unlabelled=unlabelled,
        run=run,
        files=files,
        conversion=conversion,
        served=served_files(
            measured.assessment and measured.assessment.rule, run.risk, bool(conversion)
        ),
    )
    return with_warnings(record)
