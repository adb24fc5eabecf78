import re
import shutil
from dataclasses import replace

import pytest

from pbprior.data.module import SplitDataModule
from pbprior.networks import SmallCNN
from pbprior.posterior.certifier import RowCertifier
from pbprior.run_folder import RunFolder
from pbprior.training.trainers import Trainers
from pbprior.validate import revalidate
from tests.support import sample_arrays, write_idx_folder


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_draws_afresh_and_changes_nothing(copied, cli):
    before = contents(copied)
    runs = [cli("validate", "--run_dir", copied, "--seed_everything", seed) for seed in (0, 1)]
    assert [code for code, _, _ in runs] == [0, 0]
    assert runs[0][1] != runs[1][1]
    for _, out, _ in runs:
        bound = float(re.search(r"at most ([\d.]+)%", out)[1]) / 100
        assert bound == pytest.approx(RunFolder(copied).certificate().best.bound, abs=0.03)
    assert contents(copied) == before


@pytest.mark.slow
def test_recovers_the_kl_and_the_errors_of_a_low_rank_prior(quick, cli, digits, tmp_path):
    options = "--network SmallCNN --network.stages [[4]] --ks [0.5] --prior.kind ensemble"
    options += " --prior.epochs 2 --prior.rank 2 --run_dir run"
    assert cli(*quick, *options.split())[0] == 0
    run, data = RunFolder(tmp_path / "run"), SplitDataModule(str(digits))
    network = SmallCNN(data.input_shape, 10, [[4]])
    again = revalidate(run, network, data, Trainers({"accelerator": "cpu"}), seed=1).best
    stored = run.certificate().best
    assert again.kl == pytest.approx(stored.kl, rel=1e-9)
    assert again.holdout_errors == stored.holdout_errors
    assert again.counts.mean_errors == stored.counts.mean_errors


@pytest.mark.parametrize("count", ["mean_errors", "turned_wrong"])
def test_forged_counts_with_matching_arithmetic_are_caught(quick, cli, monkeypatch, count):
    real = RowCertifier.evidence

    def flattering(certifier, posterior, counts):
        lower = {count: 0 if count == "turned_wrong" else counts.mean_errors - 1}
        return real(certifier, posterior, replace(counts, **lower))

    with monkeypatch.context() as patch:
        patch.setattr(RowCertifier, "evidence", flattering)
        options = "--ks [0.5] --prior.variances [0.01] --monte_carlo.max_trials 30000 --run_dir run"
        assert cli(*quick, *options.split())[0] == 0
    assert cli("verify", "run")[0] == 0
    code, _, err = cli("validate", "--run_dir", "run")
    assert (code, "is now counted as" in err) == (2, True)


def test_other_data_is_refused(copied, cli, tmp_path):
    images, labels = sample_arrays(600)
    images[7, 0, 0] += 1
    other = write_idx_folder(tmp_path / "other", (images, labels))
    code, _, err = cli("validate", "--run_dir", copied, "--data.source", other)
    assert code == 2
    assert "The data differs" in err


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("k0.5/posterior.safetensors", lambda b: b[:-1] + b"?", "not the file that was certified"),
        ("certificate.json", lambda b: b[:100], "malformed"),
        ("certificate.json", lambda b: b"[]", "malformed"),
        ("certificate.json", lambda b: b.replace(b'"format": ', b'"format": 9'), "Upgrade"),
        ("certificate.json", lambda b: b.replace(b'"ledger"', b'"x"'), "malformed"),
        ("certificate.json", lambda b: re.sub(rb'"kl": [^,]*', b'"kl": 9e9', b), "Do not trust"),
        ("config.yaml", lambda b: b"", "not the configuration of a run"),
        ("config.yaml", lambda b: b"!!python/name:os.getcwd", "Cannot read"),
        ("config.yaml", lambda b: b.replace(b"- 16", b"- 17"), "do not fit this network"),
    ],
)
def test_a_damaged_run_is_named(copied, cli, name, damage, message):
    (copied / name).write_bytes(damage((copied / name).read_bytes()))
    code, _, err = cli("validate", "--run_dir", copied)
    assert code == 2
    assert message in err


def test_a_run_cannot_import_code_unless_the_user_names_it(copied, cli, tmp_path, monkeypatch):
    source = "from pbprior.networks import FullyConnected\nopen('imported', 'w').close()\n"
    (tmp_path / "planted.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    config = copied / "config.yaml"
    config.write_text(
        config.read_text().replace("pbprior.networks.FullyConnected", "planted.FullyConnected")
    )
    code, _, err = cli("validate", "--run_dir", copied)
    assert code == 2
    assert "--network planted.FullyConnected" in err
    assert not (tmp_path / "imported").exists()
    assert cli("validate", "--run_dir", copied, "--network", "planted.FullyConnected")[0] == 0
