import copy
import hashlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from safetensors.numpy import load_file, save_file

from pbprior import Certificate, PBPriorError
from pbprior.bounds.ledger import Bounder
from pbprior.certificate.records import Row
from pbprior.certificate.verification import verify
from tests.support import slow_except
from tests.verification.conftest import RELEASED

SCHEMA = Path(__file__).parents[2] / "docs/certificate.schema.json"
# No arithmetic depends on these, or on an option that was not chosen.
DESCRIPTIVE = {"data", "sgd", "seeds", "signature", "options", "also_in_training_data"}
DESCRIPTIVE |= {"confusion", "distinct", "test_error", "distance_to_sgd", "prior_distance_to_sgd"}


def read(folder):
    return json.loads((folder / "certificate.json").read_text())


def verify_alone(record, folder):
    (folder / "alone.json").write_text(json.dumps(record))
    return verify(folder / "alone.json")


def numbers(record, path=()):
    if isinstance(record, dict | list):
        for key, value in record.items() if isinstance(record, dict) else enumerate(record):
            if key not in DESCRIPTIVE:
                yield from numbers(value, (*path, key))
    elif type(record) in (int, float):
        yield path, record


def edited(record, path, value):
    parent = record = copy.deepcopy(record)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return record


def without_the_first_k(record):
    del record["rows"][0], record["deployable"]["candidates"][:2]


@pytest.mark.parametrize("name", slow_except(["run", "drawn", "sgd"], "drawn"))
def test_an_edit_to_any_one_number_is_caught(stored, name):
    record, missed = read(stored / name), []
    verify_alone(record, stored)
    found = [(path, value) for path, value in numbers(record) if path[0] != "run"]
    for path, value in found:
        step = 1 if isinstance(value, int) else 1e-3 * abs(value) + 1e-3 * (abs(value) < 1e-6)
        for changed in (value + step, value - step):
            try:
                verify_alone(edited(record, path, changed), stored)
            except PBPriorError:
                continue
            missed.append((path, value, changed))
    assert len(found) > 12
    # Only the weights show an edit to the mean of several λs, or to a negative density ratio,
    # which the bound takes as 0.
    if record.get("rows", [{}])[0].get("tensor_variances"):
        missed = [m for m in missed if m[0][-2:] != ("prior_variance", "value")]
    assert [m for m in missed if not (m[0][-1] == "log_density_ratio" and m[1] < 0)] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r["ledger"].pop(), "exactly these entries"),
        (lambda r: r["deployable"]["ledger"].pop(0), "exactly these entries"),
        (lambda r: r["ledger"][0].update(delta=0.05), "overspent"),
        (lambda r: r["rows"].pop(0), "one drawn and one prior"),
        (without_the_first_k, "rows.0.budget.k_weight is"),
        (lambda r: r["deployable"]["candidates"].pop(), "one drawn and one prior"),
        (lambda r: r["rows"][1].update(kl=float("nan")), "finite number"),
        (lambda r: r["rows"][1].update(kl=-1), "greater than or equal to 0"),
        (lambda r: r["rows"][1].update(n=270.0), "integer"),
        (lambda r: r["rows"][1].update(bound="0.1"), "rows.1.bound"),
        (lambda r: r["rows"][1].update(trade_off=None), "takes a τ or β"),
        (lambda r: r["rows"][1]["budget"].update(inequality="kl"), "takes no τ or β"),
        (lambda r: r["rows"][1]["counts"].update(passes=10**400), "too large|evidence gives"),
        (
            lambda r: r["rows"][1]["budget"]["trade_offs"]["options"][-1].update(weight=0.5),
            "sum to",
        ),
        (lambda r: r.pop("m"), "'m': 'Field required"),
        (lambda r: r["rows"][1]["counts"].update(extra=1), "counts.extra"),
        (lambda r: r["data"].update(extra=1), "data.extra"),
        (lambda r: r["rows"][1]["budget"].update(inequality="pinsker"), "pinsker"),
        (lambda r: r.update(classifier="drawn network"), "classifier is 'drawn network'"),
    ],
)
def test_a_broken_certificate_is_explained(stored, change, message):
    record = read(stored / "run")
    change(record)
    with pytest.raises(PBPriorError, match=message):
        verify_alone(record, stored)


def test_a_copied_field_may_not_differ_even_by_rounding():
    record = read(RELEASED[2] / "evaluation")
    record["rule"]["threshold"] *= 1 + 1e-12
    with pytest.raises(PBPriorError, match=r"rule\.threshold is"):
        Certificate.from_json(json.dumps(record))


def test_an_older_run_that_lacks_a_claim_gets_a_message():
    record = read(RELEASED[2] / "regression")
    record["deployable"]["candidates"][0]["assessment"]["claims"].pop()
    with pytest.raises(PBPriorError, match="claims has 1 entries, and the evidence gives 2"):
        Certificate.from_json(json.dumps(record))


def test_an_export_is_only_as_good_as_its_run(stored):
    record = read(stored / "sgd")
    with pytest.raises(PBPriorError, match=r"run\.rows\.0\.bound is"):
        verify_alone(edited(record, ("run", "rows", 0, "kl"), 0.0), stored)
    with pytest.raises(PBPriorError, match="origin is prior"):
        verify_alone(edited(record, ("origin",), "prior"), stored)


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"{}", b"\xff\xfe\x00", b"[" * 10**5, b'{"format":1,"format":1}']
)
def test_malformed_json_gets_a_message(cli, tmp_path, content):
    (tmp_path / "certificate.json").write_bytes(content)
    code, _, err = cli("verify", "certificate.json")
    assert code == 2
    assert "malformed" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_certificate_that_was_saved_again_still_holds(stored, encoding):
    text = json.dumps(read(stored / "run"), sort_keys=True, indent=1).replace("\n", "\r\n")
    (stored / "run/certificate.json").write_bytes(text.encode(encoding))
    assert verify(stored / "run").checked


def test_it_says_what_it_checked_and_needs_no_torch(stored):
    program = "import sys; sys.modules['torch'] = None; from pbprior.__main__ import main\n"
    program += "files = 'run/certificate.json', 'alone.json'\n"
    program += "sys.exit(sum(main(['verify', f, '--details']) for f in files))"
    verify_alone(read(stored / "run") | {"assumptions": ["\x1b[2J\nChecked:"]}, stored)
    out = subprocess.check_output([sys.executable, "-c", program], cwd=stored, text=True)
    with_files, alone = (part.split("Taken on trust:") for part in out.split("\nChecked:\n")[1:3])
    assert "Each KL follows" in with_files[0]
    assert "Each KL follows" not in alone[0]
    assert "The KLs" in alone[1]
    assert "\x1b" not in out


@pytest.mark.parametrize(
    "name", ["run/sgd.safetensors", "run/k0.5/drawn.safetensors", "sgd/model.safetensors"]
)
def test_a_changed_or_missing_file_is_named(stored, name):
    path, folder = stored / name, stored / name.partition("/")[0]
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(PBPriorError, match=f"{path.name} is not the file"):
        verify(folder)
    path.unlink()
    with pytest.raises(PBPriorError, match=f"{path.name} is missing"):
        verify(folder / "certificate.json")


def test_a_lower_kl_with_matching_arithmetic_is_caught_by_the_weights(stored):
    run = Certificate.from_json((stored / "run/certificate.json").read_text())
    row = run.rows[0]
    evidence = replace(row.evidence, kl=row.kl / 2)
    forged = Row.from_evidence(Bounder.of(row.budget), evidence, **vars(row))
    (stored / "run/certificate.json").write_text(replace(run, rows=(forged, run.rows[1])).to_json())
    verify_alone(read(stored / "run"), stored)
    with pytest.raises(PBPriorError, match="At k = 0, the KL is"):
        verify(stored / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {name: 1.001 * v for name, v in t.items()}, "not the draw that the seed gives"),
        (lambda t: t | {"buffer": t["head.bias"] + 1}, "outside the random parameters"),
        (lambda t: {name: v.astype("float16") for name, v in t.items()}, "not float32"),
    ],
)
def test_another_drawn_network_with_a_matching_hash_is_caught(stored, change, message):
    record, path = read(stored / "run"), stored / "run/k0.0/drawn.safetensors"
    save_file(change(load_file(path)), path)
    record["deployable"]["candidates"][0]["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    (stored / "run/certificate.json").write_text(json.dumps(record))
    with pytest.raises(PBPriorError, match=message):
        verify(stored / "run")


def test_m_must_match_the_fingerprints(stored):
    record = edited(read(stored / "run"), ("data", "set_aside"), 61)
    (stored / "run/certificate.json").write_text(json.dumps(record))
    with pytest.raises(PBPriorError, match="m does not match"):
        verify(stored / "run")


@pytest.mark.parametrize("name", ["drawn", "sgd"])
def test_an_export_must_hold_the_runs_weights(stored, name):
    with pytest.raises(PBPriorError, match="not those of the run"):
        verify_alone(read(stored / name) | {"weights_sha256": "0" * 64}, stored)


def test_the_published_schema_is_a_schema_that_plain_tools_can_apply(stored):
    schema = json.loads(SCHEMA.read_text(encoding="utf-8"))
    Draft202012Validator.check_schema(schema)
    for name in ("run", "drawn", "sgd"):
        Draft202012Validator(schema).validate(
            json.loads(verify(stored / name).certificate.to_json())
        )
