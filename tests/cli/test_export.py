import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pbprior import SplitDataModule
from pbprior.networks import FullyConnected
from tests.exports.conftest import untraced  # noqa: F401
from tests.support import sample_arrays, slow_except

WITHOUT_PBPRIOR = """
import sys
import numpy as np, torch
sys.modules["pbprior"] = None
data = np.load("bound_set.npz")
scores = torch.export.load("out/model.pt2").module()(torch.from_numpy(data["x"]))
print(int((scores.argmax(1).numpy() != data["y"]).sum()))
"""


def export(cli, run, tmp_path, *options, output="out"):
    code, out, err = cli("export", "--run_dir", run, "--output", output, *options)
    assert code == 0, err
    return json.loads((tmp_path / output / "certificate.json").read_text()), out


def load(path):
    network = FullyConnected((1, 14, 14), 10, [16])
    network.load_state_dict(load_file(path))
    return network


@pytest.mark.parametrize("classifier", slow_except(["drawn", "prior"], "drawn"))
def test_the_export_makes_exactly_the_certified_errors(finished, digits, cli, tmp_path, classifier):
    certificate, _ = export(cli, finished, tmp_path, "--classifier", classifier)
    measured, weights = certificate["measured"], tmp_path / "out/model.safetensors"
    assert (
        certificate["classifier"]
        == {"drawn": "drawn network", "prior": "fixed network"}[classifier]
    )
    assert certificate["weights_sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest()
    x, y = SplitDataModule(str(digits)).bound_set(measured["k"]).batch(torch.arange(measured["n"]))
    assert (load(weights)(x).argmax(1) != y).sum() == measured["errors"]
    np.savez(tmp_path / "bound_set.npz", x=x, y=y)
    alone = subprocess.run([sys.executable, "-c", WITHOUT_PBPRIOR], capture_output=True, check=True)
    assert int(alone.stdout) == measured["errors"]


def test_the_drawn_network_is_a_draw_and_not_the_mean(finished):
    posterior, drawn = (
        load_file(finished / f"k0.0/{n}.safetensors") for n in ("posterior", "drawn")
    )
    name = "body.1.weight"
    noise = (drawn[name] - posterior[f"mean.{name}"]) / posterior[f"std.{name}"]
    assert abs(noise.mean()) < 0.07
    assert abs(noise.std() - 1) < 0.07


def test_exporting_again_gives_the_same_network_and_the_default_is_the_best(
    finished, cli, tmp_path
):
    first, out = export(cli, finished, tmp_path)
    assert export(cli, finished, tmp_path, output="again")[0] == first
    assert first["bound"] == min(
        candidate["bound"] for candidate in first["run"]["deployable"]["candidates"]
    )
    assert sum(entry["delta"] for entry in first["ledger"]) <= 0.05
    assert "the Gibbs classifier" not in out
    assert "never overwritten" in cli("export", "--run_dir", finished, "--output", "out")[2]


@pytest.mark.usefixtures("untraced")
def test_the_sgd_solution_is_certified_by_its_disagreement(quick, digits, cli, tmp_path):
    finished = tmp_path / "run"
    cli(*quick, "--ks=[0.5]", "--prior.kind=continued", "--run_dir", finished)
    certificate, _ = export(cli, finished, tmp_path, "--classifier=sgd", "--unlabelled=test")
    gap, reference = certificate["disagreement"], certificate["measured"]
    export(cli, finished, tmp_path, "--classifier", reference["origin"], output="reference")
    x, y = SplitDataModule(str(digits)).loaded.test.batch(torch.arange(200))
    solution = load(finished / "sgd.safetensors")(x).argmax(1)
    assert torch.equal(load(tmp_path / "out/model.safetensors")(x).argmax(1), solution)
    theirs = load(tmp_path / "reference/model.safetensors")(x).argmax(1)
    assert (gap["inputs"], gap["disagreements"]) == (200, (solution != theirs).sum())
    assert certificate["bound"] == pytest.approx(reference["bound"] + gap["rate_upper"])
    assert 0.6 > certificate["bound"] > (solution != y).float().mean()


@pytest.mark.usefixtures("untraced")
def test_a_useless_network_of_another_shape_is_not_flattered(finished, cli, tmp_path):
    torch.save(FullyConnected((1, 14, 14), 10, [5]).state_dict(), tmp_path / "mine.pt")
    fixed = ["--fixed.weights=mine.pt", "--fixed.network=pbprior.networks.FullyConnected"]
    fixed += ['--fixed.init_args={"hidden": [5]}', "--unlabelled=test"]
    certificate, _ = export(cli, finished, tmp_path, *fixed)
    assert (certificate["origin"], certificate["classifier"]) == ("own", "fixed network")
    assert certificate["bound"] > 0.85


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.arange(600)[::-1], "600 of the 600"),
        (np.arange(300, 900), "300 of the 600"),
        (np.arange(600, 620).repeat(30), "repeats of each other"),
    ],
)
def test_inputs_that_are_not_new_are_refused(finished, cli, tmp_path, rows, message):
    np.savez(tmp_path / "u.npz", x=sample_arrays(900)[0][rows])
    code, _, err = cli(
        "export", "--run_dir", finished, "--output=out", "--classifier=sgd", "--unlabelled=u.npz"
    )
    assert code == 2
    assert message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("untraced")
def test_a_few_inputs_from_s_are_reported_and_kept(finished, cli, tmp_path):
    np.savez(tmp_path / "u.npz", x=sample_arrays(900)[0][593:])
    certificate, out = export(
        cli, finished, tmp_path, "--classifier=sgd", "--unlabelled=u.npz", "--details=true"
    )
    assert certificate["unlabelled"]["also_in_training_data"] == 7
    assert certificate["disagreement"]["inputs"] == 307
    assert "7 also occur" in out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--classifier=sgd", "--unlabelled"),
        ("--unlabelled=test", "--classifier sgd"),
        ("--classifier=mean", "mean"),
        ("--classifier=sgd --unlabelled=nowhere", "no file or folder"),
        ("--unlabelled=test --fixed.weights=run/config.yaml", "as weights"),
        ("--unlabelled=test --fixed.weights=run/k0.5/posterior.safetensors", "do not fit"),
    ],
)
def test_bad_requests_are_named(finished, cli, tmp_path, options, message):
    shutil.copytree(finished, tmp_path / "run")
    code, _, err = cli("export", "--run_dir=run", *options.split())
    assert code == 2
    assert message in err


def test_a_swapped_draw_is_refused(finished, cli, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    for folder in run.glob("k*"):
        shutil.copy(run / "sgd.safetensors", folder / "drawn.safetensors")
    assert (
        "not the file that was certified" in cli("export", "--run_dir=run", "--classifier=drawn")[2]
    )


@pytest.mark.slow
@pytest.mark.parametrize("written", [0, 1, 5])
def test_a_killed_export_can_be_repeated(finished, cli, tmp_path, written):
    whole, _ = export(cli, finished, tmp_path)
    names = ["model.safetensors", "model.pt2", "network.json", "preprocessing.json", "report.html"]
    lost = [tmp_path / "out" / name for name in [*names, "certificate.json"][written:]]
    for path in lost:
        path.unlink()
    Path(f"{lost[0]}.partial").write_bytes(b"cut short")
    assert export(cli, finished, tmp_path)[0] == whole
    assert not list((tmp_path / "out").glob("*.partial"))


@pytest.mark.parametrize("name", ["model.safetensors", "report.html", "notes.txt"])
def test_somebody_elses_files_are_never_overwritten(finished, cli, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert "never overwritten" in cli("export", "--run_dir", finished, "--output=out")[2]
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]
