"""What a new user sees: the terminal, the help and the report."""

import base64
import io
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import pbprior
from pbprior.cli.options import spell_out_signs

FIT = "fit --config table --data.source t.csv --data.label y --prior.epochs 2 --run_dir run"


def percentages(out):
    return re.findall(r"wrong on at most ([\d.]+)%", out)


@pytest.mark.slow
def test_each_command_says_one_bound_and_the_next_command(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=400)
    pd.DataFrame({"x": x, "y": np.where(x > 0, "up", "down")}).to_csv("t.csv", index=False)
    fit = cli(*FIT.split())[1]
    export = cli(*fit.rpartition("pbprior ")[2].split())[1]
    verify = cli("verify", "run")[1]
    for out in (fit, export, verify):
        assert len(out.split()) < 150
        assert "With probability at least 95%" in out.splitlines()[0]
        assert percentages(out) == percentages(fit)[:1]
        assert "of the class down" in out and "--details true" in out
    assert cli(*export.rpartition("pbprior ")[2].replace("FILE", "t.csv").split())[0] == 0
    certificate = pbprior.Certificate.from_json((tmp_path / "run/certificate.json").read_bytes())
    assert fit.startswith(str(certificate).rpartition("\n\n")[0])
    assert cli(*FIT.split(), "--resume", "--details", "true")[1].startswith(certificate.details())
    for folder in ("run", "run/export-best"):
        page = (tmp_path / folder / "report.html").read_text(encoding="utf-8")
        assert not re.search("Gibbs|posterior|PAC|<img", page)


def test_a_run_of_the_whole_method_shows_its_bound_against_k(finished, cli):
    out = cli("verify", finished)[1]
    rows = pbprior.Certificate.from_json((finished / "certificate.json").read_bytes()).rows
    ks, bounds = (line.split()[1:] for line in out.splitlines()[2:4])
    assert ks == ["0", "0.125", "0.5"]
    assert [float(bound[:-1]) / 100 for bound in bounds] == pytest.approx(
        np.ceil([row.bound * 1e4 for row in rows]) / 1e4
    )
    assert len(out.split()) < 150


def test_many_claims_give_the_weakest_and_count_the_rest():
    random = np.random.default_rng(0)
    labels, by = random.integers(12, size=3000), random.integers(6, size=3000)
    answers = np.where(((labels == 7) | (by == 4)) & (random.random(3000) < 0.5), 0, labels)
    found = pbprior.evaluate(labels, answers, by=by)
    short = str(found)
    assert len(short.split()) < 150
    assert "class 7, the weakest of 12" in short and "is 4, the weakest of 6" in short
    assert f"Not shown: {len(found.claims) - 3} claims" in short
    assert all(line in found.details() for line in found.assumptions)


def test_what_does_not_fit_is_counted_and_a_doubt_always_shows():
    found = pbprior.evaluate([0, 1] * 50, [0, 1] * 50)
    long = " ".join(["word"] * 200)
    changed = {
        "assumptions": (long,),
        "warnings": ("Short.", long, "Doubt."),
        "doubts": ("Doubt.",),
    }
    short = str(type(found)(**vars(found) | changed))
    assert "Warning: Doubt." in short and "Warning: Short." in short
    assert "Not shown: 1 warning, 1 assumption." in short


@pytest.mark.slow
def test_the_help_is_short_and_names_only_real_options(cli):
    (code, short, _), full = cli("fit", "--help"), cli("fit", "--help_all")[1]
    assert code == 0 and len(short.splitlines()) <= 70
    assert set(re.findall(r"--[\w.]+\w", short)) <= set(re.findall(r"--[\w.]+\w", full))
    assert "--monte_carlo.slack" in full


@pytest.mark.slow
def test_figures_keep_names_in_any_script_as_text(tmp_path):
    names = ["北京", "القاهرة", "दिल्ली", "</text><a>$x$"]
    labels = [0, 1] * 200
    pbprior.evaluate(labels, labels, by=np.repeat(names, 100), output=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    svg = base64.b64decode(re.search(r'<img [^>]*svg\+xml;base64,([^"]*)', page)[1])
    assert set(names) <= set(ElementTree.fromstring(svg).itertext())


@pytest.mark.slow
def test_the_report_and_tensorboards_page_import_without_matplotlib():
    program = "import sys; sys.modules['matplotlib'] = None\n"
    program += "from pbprior.report import page, tensorboard"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_signs_that_a_console_lacks_become_words(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    spell_out_signs()
    console.write("δ ≤ 5% für 北")
    assert console.buffer.getvalue().decode("cp1252") == "delta <= 5% für \\u5317"


@pytest.mark.slow
def test_evaluate_has_the_same_form_and_suits_a_western_console(tmp_path, monkeypatch):
    rows = {"y": [0, 1] * 100, "guess": [0, 1] * 99 + [1, 0], "region": ["n"] * 100 + ["s"] * 100}
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv", index=False)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    evaluate = "evaluate --input t.csv --label y --prediction guess --by region"
    short, full = (
        subprocess.check_output(
            [sys.executable, "-m", "pbprior", *evaluate.split(), option], cwd=tmp_path
        ).decode("cp1252")
        for option in ("--output=out", "--details=true")
    )
    assert short.startswith("With probability") and len(short.split()) < 150
    assert "pbprior verify out --max_error" in short.splitlines()[-1]
    assert "<=" in full and "\\" not in full
