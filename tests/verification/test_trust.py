"""Every stored field is either checked, or listed as taken on trust."""

import json
import re
import shutil

import numpy as np
import pytest

import pbprior
from pbprior import PBPriorError
from pbprior.__main__ import main
from pbprior.certificate import findings, verification
from pbprior.certificate.verification import verify
from tests.verification.make_fixture import FIT
from tests.verification.test_verify import edited

RULES = {
    "abstains": "--target.answered_error 0.3 --data.independent true",
    "groups": "--data.group who --target.positive big --target.recall 0.5 --claims [precision]",
}
EVALUATIONS = {
    "plain": {"claims": ["precision"]},
    "recall": {"target": {"positive": 1, "recall": 0.5}},
    "answers": {"target": {"answered_error": 0.5}, "group": np.arange(400) // 2},
}
# For a field that takes one of a few words, or that is null.
OTHERS = ("recall", "network", "legacy", "outputs", "plain", "prior", "own", "kl", 0.5, 1)


@pytest.fixture(scope="module")
def kinds(today, tmp_path_factory):
    folder = shutil.copytree(today, tmp_path_factory.mktemp("kinds"), dirs_exist_ok=True)
    lines = (folder / "table.csv").read_text().splitlines()
    rows = [f"{line},g{number // 3}" for number, line in enumerate(lines[1:])]
    (folder / "table.csv").write_text("\n".join([f"{lines[0]},who", *rows]))
    quick = "--ks [0.5] --prior.kind continued --prior.rank 0 --posterior.steps 0 --bound.beta 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, options in RULES.items():
            assert main(f"{FIT} {quick} {options} --run_dir {name}".split()) == 0
        assert (
            main(["export", "--run_dir", "abstains", "--output", "onnx", "--format", "onnx-int8"])
            == 0
        )
    labels, model = np.arange(400) % 2, folder / "table.csv"
    scores = labels + np.random.default_rng(0).normal(size=400) / 2
    for name, options in EVALUATIONS.items():
        given = {"recall": scores, "answers": abs(scores - 0.5)}.get(name)
        options = options | {"output": folder / name, "model": model if name == "plain" else None}
        answers = None if name == "recall" else 1 * (scores > 0.5)
        pbprior.evaluate(labels, answers, scores=given, **options)
    return folder


def leaves(part, path=()):
    """Of a long list, only the ends."""
    if isinstance(part, dict):
        for key, value in part.items():
            yield from leaves(value, (*path, key))
    elif isinstance(part, list) and part:
        for place in range(len(part)) if len(part) <= 4 else (0, -1):
            yield from leaves(part[place], (*path, place))
    else:
        yield path, part


def changes(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1]
    if isinstance(value, float):
        return [value * 0.99 + 1e-4, None]
    if isinstance(value, list):
        return [["more"]]
    if value is None:
        return OTHERS[-3:]
    if re.fullmatch("[0-9a-f]{64}", value):
        return ["0" * 64]
    return [value + "x", None, *(word for word in OTHERS[:-2] if word != value)]


def listed(verified):
    return {
        name
        for line in verified.trusted
        for names in re.findall(r"\(([^)]*)\)\.$", line)
        for name in names.split(", ")
    }


def missed(file, only=None):
    """The changes that `verify` accepts in a field that it does not list."""
    record, names, found = json.loads(file.read_text()), listed(verify(file)), []
    for path, value in leaves(record):
        dotted = "".join(f".{key}" for key in path if isinstance(key, str)) + "."
        is_run = path[0] == "run" and len(path) > 2  # The run's own case changes those.
        if is_run or any(f".{name}." in dotted for name in names):
            continue
        if only and not any(f".{name}." in dotted for name in only):
            continue
        for changed in changes(value):
            file.write_text(json.dumps(edited(record, path, changed)))
            try:
                verify(file)
            except PBPriorError:
                continue
            found.append((path, changed))
    file.write_text(json.dumps(record))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run", "drawn", "sgd", "onnx", *RULES, *EVALUATIONS])
def test_a_change_to_any_field_is_caught_or_that_field_is_listed(kinds, name, tmp_path):
    alone = shutil.copy(kinds / name / "certificate.json", tmp_path / "alone.json")
    assert missed(alone) == []
    # Beside its files it lists fewer, and must then catch the others.
    beside = kinds / name / "certificate.json"
    if fewer := listed(verify(alone)) - listed(verify(beside)):
        assert missed(beside, only=fewer) == []


@pytest.mark.slow
def test_the_tables_name_only_fields_that_exist(kinds, tmp_path):
    seen = set()
    for file in kinds.glob("*/certificate.json"):
        seen |= listed(verify(shutil.copy(file, tmp_path / "alone.json")))
    tables = findings.ALWAYS_TRUSTED | findings.TRUSTED_WITHOUT_RUN | findings.TRUSTED_WITHOUT_FILES
    assert seen >= set(" ".join(tables.values()).split())


@pytest.mark.slow
def test_a_field_that_is_left_out_of_the_tables_is_noticed(kinds, monkeypatch):
    monkeypatch.setattr(verification, "ALWAYS_TRUSTED", {})
    found = missed(kinds / "recall/certificate.json", only=["name"])
    assert (("data", "name"), "the test setx") in found
