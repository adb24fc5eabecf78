import json
import math
from decimal import Decimal

import pytest
import yaml
from scipy.stats import beta
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from pbprior.base.errors import require
from pbprior.bounds.monte_carlo import Counts, risk_upper_bound
from pbprior.posterior import single_networks
from pbprior.presets import presets
from pbprior.report import numbers, text
from pbprior.report.certificate import Certificate
from pbprior.settings import Settings
from pbprior.training import trainer_options


def read(folder):
    return json.loads((folder / "certificate.json").read_text())


def gibbs_bound(folder):
    return min(row["bound"] for row in read(folder)["rows"])


def test_the_certificate_can_be_recomputed_by_hand(finished):
    certificate = read(finished)
    assert (certificate["format"], certificate["m"], certificate["delta"]) == (4, 600, 0.05)
    pac_bayes, monte_carlo = (entry["delta"] for entry in certificate["ledger"])
    assert pac_bayes + monte_carlo <= 0.05
    assert [row["n"] for row in certificate["rows"]] == [600, 525, 300]
    for row in certificate["rows"]:
        tau, n, wrong = row["trade_off"]["value"], row["n"], row["holdout_errors"]
        delta = pac_bayes / 3 * row["prior_variance"]["weight"] * row["trade_off"]["weight"]
        bracket = row["empirical_risk_upper"] + tau * (row["kl"] + math.log(1 / delta)) / n
        assert row["bound"] == pytest.approx(min(1, bracket / (1 - 1 / (2 * tau))))
        assert row["budget"]["monte_carlo_delta"] == pytest.approx(monte_carlo / 3)
        assert row["holdout_bound"] == pytest.approx(beta.ppf(1 - 0.05 / 3, wrong + 1, n - wrong))
        upper = risk_upper_bound(Counts(**row["counts"]), row["estimator"], monte_carlo / 3)
        assert row["empirical_risk"] < row["empirical_risk_upper"] == pytest.approx(upper)
        assert row["test_error"] < row["bound"]
    best = min(certificate["deployable"]["candidates"], key=lambda network: network["bound"])
    assert (certificate["bound"], certificate["k"]) == (best["bound"], best["k"])


def test_the_certificate_survives_a_round_trip(finished):
    stored = (finished / "certificate.json").read_text()
    assert Certificate.from_json(stored).to_json() == stored


def test_the_figure_is_stored_in_both_formats(finished):
    assert (finished / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert (finished / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_tensorboard_has_the_bound_by_k_and_each_stages_curves(finished):
    def events(name):
        return EventAccumulator(str(finished / "tensorboard" / name)).Reload()

    summary = events("certificate")
    points = summary.Scalars("by_k_times_1000/bound")
    assert [point.step for point in points] == [0, 125, 500]
    assert [p.value for p in points] == pytest.approx([r["bound"] for r in read(finished)["rows"]])
    assert summary.Tags()["images"] == ["bound_versus_k"]
    assert "certificate/text_summary" in summary.Tags()["tensors"]
    assert events("SGD").Scalars("sgd/training_error")[-1].value <= 0.2
    assert len(events("posterior_k=0.5").Scalars("posterior/kl")) > 1


def test_tensorboard_has_the_settings_and_shows_each_row_at_once(
    finished, quick, cli, tmp_path, monkeypatch
):
    def events(folder):
        return EventAccumulator(str(folder / "tensorboard/certificate")).Reload()

    start = events(finished).PluginTagToContent("hparams")["_hparams_/session_start_info"]
    settings = HParamsPluginData.FromString(start).session_start_info.hparams
    assert settings["bound.inequality"].string_value == "linear"
    assert events(finished).Scalars("best/bound")[0].value == pytest.approx(gibbs_bound(finished))
    monkeypatch.setattr(single_networks, "of_draw", lambda *_: require(False, "after a row"))
    assert cli(*quick, "--run_dir", "run")[0] == 2
    assert [p.step for p in events(tmp_path / "run").Scalars("by_k_times_1000/bound")] == [0]


def test_the_stored_config_repeats_the_run_and_the_sentence_states_it(finished, cli, tmp_path):
    code, out, err = cli("fit", "--config", finished / "config.yaml")
    assert code == 0
    (again,) = (tmp_path / "runs").iterdir()
    assert read(again) == read(finished)
    percent = math.ceil(gibbs_bound(finished) * 10**4) / 100
    for part in ("at least 95%", "Gibbs classifier", f"at most {percent:.2f}%", "independently"):
        assert part in out
    for stage in ("SGD", "posterior k=0.5", "Monte Carlo k=0.5"):
        assert stage in err


def test_an_existing_run_is_never_overwritten(finished, quick, cli):
    before = read(finished)
    code, _, err = cli(*quick, "--run_dir", finished, "--seed_everything", 1)
    assert code != 0
    assert "never overwritten" in err
    assert read(finished) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", presets())
def test_every_preset_is_a_valid_configuration(cli, name):
    code, out, _ = cli("fit", f"--config={name}", "--print_config")
    config = yaml.safe_load(out)
    assert code == 0
    assert Settings.of(config).delta == 0.05
    assert trainer_options.checked(config["trainer"])["devices"] == 1


def test_interpolation_follows_an_override(cli, tmp_path):
    (tmp_path / "my.yaml").write_text("posterior:\n  batch_size: ${data.batch_size}\n")
    _, out, _ = cli("fit", "--config", "my.yaml", "--data.batch_size", 77, "--print_config")
    assert yaml.safe_load(out)["posterior"]["batch_size"] == 77


def test_printed_figures_round_to_the_safe_side():
    assert numbers.ceiling(0.012301) == Decimal("0.0124")
    assert numbers.confidence(0.0001) == "99.99%"
    assert numbers.confidence(0.1) == "90%"
    assert numbers.confidence(1e-40).startswith("99.999")


def test_users_text_stays_text_in_markdown():
    assert not set("<>*|[") & set(text.markdown_text("<b>*a*|[x](y)</b>"))
