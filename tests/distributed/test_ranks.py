"""Two CPU ranks over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from scipy.stats import beta

from pbprior.base.ranks import Ranks
from pbprior.certificate.verification import verify
from pbprior.data import orders
from pbprior.data.examples import Tensors, copied_to, resident
from tests.distributed.job import FIT, fit
from tests.support import CPU, same_tensors


@pytest.fixture(scope="module")
def job(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    ended = subprocess.run(
        [sys.executable, "-m", "tests.distributed.job", digits, folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback()},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert (folder / "rank-0.json").exists(), ended.stderr
    found = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    return SimpleNamespace(folder=folder, ended=ended, found=found)


def loopback():
    return "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.slow
def test_every_stage_matches_one_process_to_rounding(job, digits, tmp_path):
    assert fit(FIT, str(digits), tmp_path) == 0
    for name in ("k0.167/snapshot", "k0.167/prior", "sgd"):
        one, two = (load_file(f / f"{name}.safetensors") for f in (tmp_path, job.folder / "plain"))
        torch.testing.assert_close(one, two, atol=1e-5, rtol=0)
    one, two = (verify(f).certificate for f in (tmp_path, job.folder / "plain"))
    assert one.sgd["training_error"] == two.sgd["training_error"]
    assert one.best.holdout_errors == two.best.holdout_errors
    assert one.bound == pytest.approx(two.bound, abs=0.05)


@pytest.mark.slow
def test_the_ranks_hold_the_same_weights_and_one_of_them_writes(job):
    assert same_tensors(*(load_file(job.folder / f"sgd-{rank}.safetensors") for rank in (0, 1)))
    assert len(list((job.folder / "plain/tensorboard/SGD").glob("events*"))) == 1
    assert job.ended.stdout.count("With probability") == 3


@pytest.mark.slow
def test_n_is_exact(job):
    for name in ("plain", "noisy"):
        assert verify(job.folder / name).certificate.best.counts.n == 499
    first, second = (found["blocks"] for found in job.found)
    assert first["n"] == second["n"] == 499
    assert first["draws"] + second["draws"] == 13  # ⌈499/40⌉, as the bound assumes.


@pytest.mark.slow
def test_a_risk_bound_is_never_below_the_exact_one_whatever_the_sampler_repeats(job):
    for found in job.found:
        assert (
            beta.isf(0.05, 21, 479) < found["risk bound"] == pytest.approx(beta.isf(0.05, 22, 478))
        )


@pytest.mark.slow
def test_the_ranks_draws_differ(job):
    first, second = (found["logits"] for found in job.found)
    assert len(set(first + second)) == 16


@pytest.mark.slow
@pytest.mark.parametrize("audit", ["audit", "fine-tuned", "validated"])
def test_the_prior_ignores_the_bound_set(job, audit):
    assert all(found[audit].startswith("No leak") for found in job.found)


@pytest.mark.slow
def test_ranks_with_different_networks_are_made_equal_or_refused(job):
    for found in job.found:
        assert found["unseeded"][0] == 100
        assert "give different outputs" in found["unseeded"][1]


@pytest.mark.slow
def test_a_resumed_job_ends_as_an_unbroken_one(job):
    assert [found["resumed"] for found in job.found] == [[130, 0]] * 2
    unbroken, resumed = (job.folder / name / "certificate.json" for name in ("noisy", "resumed"))
    assert unbroken.read_text() == resumed.read_text()


@pytest.mark.slow
def test_a_refusal_on_the_first_rank_reaches_the_others(job):
    assert [found["taken"] for found in job.found] == [2, 2]


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_without_a_certificate(job):
    assert job.ended.returncode != 0
    assert "Traceback" not in job.ended.stderr
    assert (job.folder / "killed/k0.167/posterior.safetensors").exists()
    assert not (job.folder / "killed/certificate.json").exists()


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 50))
def test_the_shares_hold_each_item_once_in_whole_units(count, size, unit):
    shares = [range(count)[Ranks(rank, size).share(count, unit)] for rank in range(size)]
    assert [item for share in shares for item in share] == list(range(count))
    assert all(share[0] % unit == 0 for share in shares if share)


@given(st.integers(2, 60), st.integers(1, 20), st.integers(1, 5))
def test_the_ranks_weighted_means_average_to_the_mean_of_each_batch(count, batch_size, size):
    examples = Tensors(torch.arange(count).double(), torch.arange(count))
    loaders = [orders.Loader(examples, orders.shuffled(count, 0), batch_size) for _ in range(size)]
    for rank, loader in enumerate(loaders):
        loader.feeding = orders.Feeding(Ranks(rank, size))
    for parts in zip(*loaders, strict=True):
        together = sum(part.inputs.mean() * part.weight for part in parts) / size
        assert together == pytest.approx(parts[0].positions.double().mean())


@pytest.mark.parametrize("device", [CPU, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_resident_data_gives_the_same_batches(device):
    device = torch.device(device)
    examples = Tensors({"a": torch.randn(700, 3), "b": torch.arange(700)}, torch.arange(700))
    copy = copied_to(examples, device) if device == CPU else resident(examples, device)
    assert copy.labels.device.type == device.type
    loaders = (orders.Loader(each, orders.shuffled(700, 0), 64) for each in (examples, copy))
    for plain, moved in zip(*loaders, strict=True):
        assert same_tensors(plain.inputs, moved.to(CPU).inputs)
        assert torch.equal(plain.labels, moved.positions)
