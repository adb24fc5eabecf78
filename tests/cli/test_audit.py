from pbprior.data.module import SplitDataModule

CONTINUED = ["--ks=[0.5]", "--prior.kind=continued", "--prior.epochs=1", "--sgd.target_error=0.5"]


def test_a_stored_run_passes_and_nothing_is_written(finished, cli, tmp_path):
    code, out, _ = cli("audit", "--config", finished / "config.yaml", *CONTINUED)
    assert (code, out[:13]) == (0, "No leak found")
    assert list(tmp_path.iterdir()) == []


def test_a_planted_leak_fails(quick, cli, monkeypatch):
    monkeypatch.setattr(SplitDataModule, "prior_set", lambda data, k: data.examples)
    code, _, err = cli("audit", *quick[1:], *CONTINUED)
    assert code == 2
    assert "leaks into the prior at k = 0.5" in err


def test_the_full_runs_target_error_plays_no_part(quick, cli):
    options = ["--ks=0.5", "--sgd.target_error=0", "--trainer.max_epochs=2"]
    assert cli("audit", *quick[1:], *options)[1].startswith("No leak found")
