import math
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import pbprior


def stored(folder):
    return pbprior.Certificate.from_json((folder / "certificate.json").read_bytes())


def ceiling(bound):
    return f"{math.ceil(bound * 1e4) / 1e4:.4f}"


@pytest.mark.slow
def test_groups_seeds_and_charges_for_the_choice(finished, quick, cli, tmp_path):
    shutil.copytree(finished, tmp_path / "seed-0")
    cli(*quick, "--seed_everything", 1, "--run_dir", "seed-1")
    cli(*quick, "--ks", "[0.5]", "--prior.kind", "continued", "--run_dir", "<b>$x^")
    names = ["seed-0", "seed-1", "<b>$x^"]
    code, out, _ = cli("compare", *names)
    assert code == 0

    certificates = [stored(tmp_path / name) for name in names]
    low, high = sorted(ceiling(c.rows[2].bound) for c in certificates[:2])
    page = (tmp_path / "comparison/comparison.md").read_text()
    (line,) = (line for line in page.splitlines() if line.startswith("| seed-{0,1} | 2 | 0.5 |"))
    assert f"| {low} | {high} |" in line
    assert "<b>" not in page
    paid = float(out.split("With δ divided by 3, the guarantee is ")[1].split(",")[0])
    assert paid > min(c.best.bound for c in certificates) + 1e-4
    assert "$" not in page
    assert (tmp_path / "comparison/comparison.png").exists()
    assert "already exists" in cli("compare", *names)[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    ["--posterior.steps=0", "--posterior.skip=true --headline=network --prior.kind=continued"],
)
def test_the_price_of_picking_is_that_of_a_smaller_delta(quick, cli, tmp_path, options):
    fit = [*quick, "--ks=[0.5]", "--prior.epochs=3", *options.split()]
    cli(*fit, "--run_dir=whole")
    cli(*fit, "--delta=0.0125", "--run_dir=quarter")
    for name in ("copy", "another", "killed"):
        shutil.copytree(tmp_path / "whole", tmp_path / name)
    (tmp_path / "killed/certificate.json").unlink()
    out = cli("compare", "whole", "copy", "another", "killed")[1]
    assert f"by 4, the guarantee is {ceiling(stored(tmp_path / 'quarter').best.bound)}" in out
    assert "no certificate: killed" in out
    assert ("Gibbs" in out) == ("steps" in options)


def test_runs_at_another_delta_are_refused(finished, quick, cli):
    cli(*quick, "--ks", "[0.5]", "--delta=0.5", "--run_dir", "other")
    assert "cannot be compared" in cli("compare", finished, "other")[2]
    assert "Give the folder of a finished run" in cli("compare", finished, "absent")[2]


@pytest.mark.slow
def test_splits_are_grouped_and_data_sets_are_kept_apart(quick, cli, tmp_path):
    odd = r"=[a_b]&50%#\{x}~^$<|--"
    changes = {f"split-{n}": f"--data.split_seed={n}" for n in range(3)} | {odd: "--data.limit=500"}
    for name, change in changes.items():
        assert cli(*quick, "--ks=[0.5]", change, f"--run_dir=./{name}")[0] == 0
    code, out, _ = cli("compare", *(f"./{name}" for name in changes))
    assert code == 0
    assert out.count("Picking the best of these") == out.count("of these 3 costs") == 1
    bounds = [stored(tmp_path / name).best.bound for name in changes]
    table = pd.read_csv(tmp_path / "comparison/comparison.csv")
    assert list(table.runs) == ["split-{0,1,2}", f"'{odd}"]
    assert table.data.nunique() == 2
    assert list(table["mean bound"]) == pytest.approx([np.mean(bounds[:3]), bounds[3]])
    assert table.sd[0] == pytest.approx(np.std(bounds[:3], ddof=1))
    assert np.isnan(table.sd[1])
    latex = (tmp_path / "comparison/comparison.tex").read_text()
    assert rf"{ceiling(table['mean bound'][0])} $\pm$ {table.sd[0]:.4f}" in latex
    escaped = r"={[}a\_b{]}\&50\%\#\textbackslash{}\{x\}\textasciitilde{}\textasciicircum{}\$"
    assert escaped + r"\textless{}\textbar{}{-}{-}" in latex
    if shutil.which("pdflatex"):
        page = r"\documentclass{article}\begin{document}\input{comparison/comparison}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", page], check=True, stdin=subprocess.DEVNULL)
