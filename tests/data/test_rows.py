"""Rows that may not be independent: repeats, identifiers of units, and an order in time."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import beta
from torch import nn

import pbprior
from pbprior import PBPriorError, SplitDataModule
from tests.cli.conftest import cli  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {
    "ks": [0.5],
    "prior": {"epochs": [3], "min_steps": 0},
    "posterior": {"steps": 2},
    "monte_carlo": {"max_trials": 1000},
    "trainer": {"max_epochs": 1},
}


def table(rows, seed=0, width=4):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, width))).add_prefix("x")
    return frame.assign(y=np.where(frame.x0 + 0.5 * rng.normal(size=rows) > 0, "yes", "no"))


def visits(patients=60, each=5):
    """Each patient's rows are alike."""
    rng = np.random.default_rng(0)
    who = rng.permutation(np.arange(patients).repeat(each))
    frame = table(patients).iloc[who].reset_index(drop=True)
    frame.iloc[:, :4] += 0.1 * rng.normal(size=(len(who), 4))
    return frame, who


def certified(frame, data=None, model=None, **options):
    config = QUICK | {"data": data or {}} | options.pop("config", {})
    label = {"label": "y"} if not isinstance(frame, tuple) else {}
    return pbprior.certify(model, frame, config=config, progress=False, **label, **options)


def module_of(frame, **options):
    data = SplitDataModule.from_dataset(frame, label="y", **options)
    data.require_independent()
    return data


def inputs_of(data):
    return data.loaded.preprocessing["names"]


def with_copies(seed=0):
    frame = table(500, seed)
    return pd.concat([frame, frame.iloc[:150]], ignore_index=True)


@pytest.mark.parametrize("independent", [False, True])
def test_repeats_are_counted_both_ways_unless_declared(independent, tmp_path):
    frame, named = with_copies(), {"certify": "prior", "claims": ["error"]}
    found = certified(frame, {"independent": independent}, config=named, run_dir=tmp_path)
    order = SplitDataModule.from_dataset(frame, label="y").order.numpy()
    shuffled = frame.iloc[order].reset_index(drop=True)
    shuffled["wrong"] = pbprior.load(tmp_path).predict(shuffled.drop(columns="y")) != shuffled.y
    held_out = shuffled.index >= 650 - found.rows[0].n
    counts = [shuffled[held_out], shuffled[held_out & ~shuffled.duplicated()]]
    bounds = [beta.ppf(0.95, c.wrong.sum() + 1, (~c.wrong).sum()) for c in counts]
    assert bounds[1] > bounds[0]
    assert found.bound == pytest.approx(bounds[0] if independent else bounds[1])
    assert found.rows[0].budget.distinct == (None if independent else len(counts[1]))
    assert any("drawn independently" in line for line in found.assumptions) == independent
    assert pbprior.Certificate.from_json(found.to_json()) == found


def test_a_posterior_is_bounded_on_the_distinct_examples_too():
    frame, config = with_copies(), {"bound": {"inequality": "kl"}}
    (row,) = certified(frame, config=config).rows
    n, q = row.budget.distinct, row.empirical_risk_upper * row.n / row.budget.distinct
    kl = q * np.log(q / row.bound) + (1 - q) * np.log((1 - q) / (1 - row.bound))
    assert n * kl == pytest.approx(row.kl + np.log(2 * n**0.5 / row.budget.pac_bayes_delta))
    assert row.holdout_bound == pytest.approx(
        beta.ppf(0.95, row.holdout_errors + 1, n - row.holdout_errors)
    )


@pytest.mark.parametrize(
    "target", [{"positive": "yes", "recall": 0.7}, {"coverage": 0.8}, {"answered_error": 0.3}]
)
def test_a_target_holds_under_both_counts(target):
    both, declared = (
        certified(with_copies(), {"independent": independent}, target=target).deployable.best()
        for independent in (False, True)
    )
    sign = -1 if "answered_error" in target else 1
    assert sign * both.assessment.rule.threshold <= sign * declared.assessment.rule.threshold
    assert both.assessment.meets_target
    assert both.assessment.distinct and not declared.assessment.distinct


def test_an_edited_second_count_does_not_hold_up():
    stored = json.loads(certified(with_copies(), config={"certify": "prior"}).to_json())
    stored["deployable"]["candidates"][0]["assessment"]["distinct"] = None
    with pytest.raises(PBPriorError, match="does not hold up"):
        pbprior.Certificate.from_json(json.dumps(stored))


@pytest.mark.parametrize("serial", [None, "numbers", "texts"])
def test_an_oversampled_class_needs_a_declaration(serial):
    frame = table(400)
    frame = pd.concat([frame[frame.y == "no"], *[frame[frame.y == "yes"][:10]] * 8])
    frame = frame.sample(frac=1, random_state=0, ignore_index=True)
    if serial:
        numbers = np.random.default_rng(0).permutation(2 * len(frame))[: len(frame)]
        frame["ref"] = numbers if serial == "numbers" else [f"r{i}x" for i in numbers]
    with pytest.raises(PBPriorError, match=r"70 of the 80 rows of the class yes .*\n.*independent"):
        certified(frame)
    module_of(frame, independent=True)


def test_an_oversampled_part_of_every_class_needs_a_declaration():
    frame = table(1000)
    with pytest.raises(PBPriorError, match="60 inputs are each repeated several times"):
        module_of(pd.concat([frame, *[frame[:60]] * 5], ignore_index=True))


def test_a_join_that_copies_some_rows_many_times_needs_a_declaration():
    copies = np.repeat([6, 2, 1], [50, 100, 850])
    with pytest.raises(PBPriorError, match="50 inputs are each repeated several times"):
        module_of(table(1000).iloc[np.arange(1000).repeat(copies)].reset_index(drop=True))


def test_rows_from_smote_need_a_declaration():
    rng, frame = np.random.default_rng(0), table(600, width=8)
    rare = frame[frame.y == "yes"].drop(columns="y").to_numpy()[:30]
    nearest, parents = ((rare[:, None] - rare) ** 2).sum(2).argsort(1), rng.integers(0, 30, 200)
    ways = rare[nearest[parents, rng.integers(1, 6, 200)]] - rare[parents]
    made = pd.DataFrame([*rare, *(rare[parents] + rng.random((200, 1)) * ways)]).add_prefix("x")
    with pytest.raises(PBPriorError, match=r"the class yes lie on a line .* SMOTE"):
        module_of(pd.concat([frame[frame.y == "no"], made.assign(y="yes")], ignore_index=True))


def test_every_doubt_is_named_and_a_category_answers_only_its_own():
    frame, who = visits()
    frame = frame.assign(country_id=np.arange(300) % 12, patient_id=who)
    with pytest.raises(PBPriorError, match=r"country_id looks like.*\n.*patient_id looks like"):
        module_of(frame.astype({"patient_id": "category"}))
    with pytest.raises(PBPriorError, match="patient_id looks like"):
        module_of(frame, categorical="country_id")
    data = module_of(frame, categorical="country_id", group="patient_id")
    assert "the same units of country_id" in data.assumptions[-1]


def test_rows_that_are_like_their_neighbours_need_an_answer():
    frame, who = visits()
    frame, who = frame.iloc[who.argsort()].reset_index(drop=True), np.sort(who)
    with pytest.raises(PBPriorError, match="much like the next"):
        module_of(frame)
    assert module_of(frame, group=who).m == 50


def test_windows_that_overlap_need_an_answer():
    series = np.random.default_rng(0).normal(size=(900, 2))
    windows = np.lib.stride_tricks.sliding_window_view(series, 6, axis=0)
    labels = np.arange(len(windows)) // 6 % 2
    with pytest.raises(PBPriorError, match="windows of a series that overlap"):
        SplitDataModule.from_dataset((windows[::2], labels[::2])).require_independent()
    SplitDataModule.from_dataset((windows[::6], labels[::6])).require_independent()


def test_an_identifier_inside_an_array_needs_an_answer():
    frame, who = visits()
    pair = frame.drop(columns="y").assign(who=who).to_numpy(), frame.y.to_numpy()
    with pytest.raises(PBPriorError, match="column 4 of the array"):
        SplitDataModule.from_dataset(pair).require_independent()


def test_long_recordings_are_units_too():
    with pytest.raises(PBPriorError, match="subject_id looks like the identifier of 3 units"):
        module_of(table(15_300).assign(subject_id=np.arange(15_300) // 5100))


def test_copies_within_a_group_are_no_repeats():
    frame = pd.concat([table(100).assign(patient=range(100))] * 3, ignore_index=True)
    assert module_of(frame, group="patient").distinct(0.5) is None


@pytest.mark.parametrize(
    "name", ["patient_id", "PatientID", "cust id", "id_patient", "speaker", "who", "MRN"]
)
@pytest.mark.parametrize("written", [int, "p{}".format])
def test_an_identifier_of_repeated_units_needs_an_answer(name, written):
    frame, who = visits()
    frame[name] = list(map(written, who))
    with pytest.raises(PBPriorError, match=rf"{name} looks like .* 60 units.*data.group"):
        module_of(frame)
    assert module_of(frame, group=name).m == 50
    assert name in inputs_of(module_of(frame, independent=True))
    assert module_of(frame, ignore=name).describe()["group"] == name


def test_ignoring_an_identifier_of_unlike_rows_declares_them_independent():
    data = module_of(table(300).assign(user_id=np.arange(300) % 40), ignore="user_id")
    assert (data.m, "value of user_id are independent" in data.assumptions[-1]) == (270, True)


@pytest.mark.parametrize("ignore", [(), "file"])
def test_a_unit_at_the_start_of_a_rows_name_needs_an_answer(ignore):
    frame, who = visits()
    frame["file"] = [f"patient{unit}_visit{row}.mp3" for row, unit in enumerate(who)]
    with pytest.raises(PBPriorError, match=r"patient\d+_visit0.mp3 seems to begin .* 60 units"):
        module_of(frame, ignore=ignore)
    assert module_of(frame, ignore=ignore, group=who).m == 50


def test_rows_that_share_their_fine_values_need_an_answer():
    frame = table(60).iloc[visits()[1]].reset_index(drop=True)
    with pytest.raises(PBPriorError, match="x0 looks like"):
        module_of(frame.assign(loaded=np.random.default_rng(0).normal(size=300)))


@pytest.mark.parametrize(
    ("group", "path"),
    [("folder", "p{}/{}.png"), ("name", "p{}_slice{}.png"), ("name", "p{}.rf.a{}b7c9.png")],
)
def test_images_of_one_unit_need_an_answer(group, path, tmp_path):
    rng = np.random.default_rng(0)
    for unit, number in np.ndindex(24, 3):
        file = tmp_path / "ab"[unit % 2] / path.format(unit, number)
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).save(file)
    with pytest.raises(PBPriorError, match=f"24 units .*--data.group {group}"):
        SplitDataModule(tmp_path).require_independent()
    (grouped := SplitDataModule(tmp_path, group=group)).require_independent()
    assert grouped.m == 24


@pytest.mark.parametrize(
    "form", ["pair", "index", "levels", "dict", "items", "labels", "parquet", "npz"]
)
def test_an_identifier_is_found_however_the_table_arrives(form, tmp_path):
    frame, who = visits()
    x, named = frame.drop(columns="y"), frame.assign(patient_id=who)
    named.to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", x=x, y=frame.y.to_numpy(str), patient_id=who)
    read = {
        "pair": lambda **o: SplitDataModule.from_dataset((x.assign(patient_id=who), frame.y), **o),
        "index": lambda **o: module_of(named.set_index("patient_id"), **o),
        "levels": lambda **o: module_of(named.set_index("patient_id", append=True), **o),
        "dict": lambda group=None: SplitDataModule.from_dataset(
            ({"x": x.to_numpy(), "patient_id": who}, frame.y), group=group and who
        ),
        "items": lambda group=None: SplitDataModule.from_dataset(
            [
                {"x": row, "patient_id": f"p{p}", "y": p % 2}
                for row, p in zip(x.to_numpy(), who, strict=True)
            ],
            group=group and who,
        ),
        "labels": lambda group=None: SplitDataModule.from_dataset(
            (x.to_numpy(), named.set_index("patient_id").y), group=group and who
        ),
        "parquet": lambda **o: SplitDataModule(tmp_path / "a.parquet", label="y", **o),
        "npz": lambda **o: SplitDataModule(tmp_path / "a.npz", **o),
    }[form]
    with pytest.raises(PBPriorError, match="patient_id looks like"):
        read().require_independent()
    grouped = read(group="patient_id")
    grouped.require_independent()
    assert len(grouped.units) == 60
    assert form in ("dict", "items") or grouped.input_shape == (4,)


@pytest.mark.parametrize(
    "values",
    [np.arange(200) // 20, [f"r{n // 20}" for n in range(200)], np.arange(200) // 4 * 7 % 50],
)
def test_a_column_whose_rows_lie_together_needs_an_answer(values):
    with pytest.raises(PBPriorError, match="rig looks like"):
        module_of(table(200).assign(rig=values))


def test_a_unit_that_spans_the_groups_needs_an_answer_too():
    frame, who = visits()
    with pytest.raises(PBPriorError, match="patient_id looks like"):
        module_of(frame.assign(patient_id=who, visit=np.arange(300) // 2), group="visit")


def test_honest_columns_are_taken_for_no_identifier():
    rng, frame = np.random.default_rng(0), table(2000)
    frame["age"] = (50 + 10 * frame.x1).round()
    frame["weight"] = frame.age + rng.normal(size=2000)
    frame["product"] = [f"p{i}" for i in rng.integers(0, 150, 2000)]
    frame["device"], frame["per_customer"] = rng.choice(["ios", "web"], 2000), frame.x2.round(1)
    frame["years_employed"], frame["time"] = (
        frame.age // 2,
        [f"{h}:30" for h in rng.integers(0, 24, 2000)],
    )
    frame["born"] = pd.Timestamp(0) + pd.to_timedelta(rng.integers(0, 900, 2000), "D")
    frame["score"] = rng.integers(0, 40, 2000)
    for column in ("age", "score", "y", "device", "per_customer"):
        data = module_of(frame.sort_values(column, kind="stable"))
        assert (data.assumptions[1:], data.loaded.warnings) == ((), ())


@pytest.mark.parametrize(
    ("name", "numbers"), [("Sl", np.arange(1, 301)), ("PassengerId", np.arange(300) ** 2)]
)
def test_a_row_number_is_no_input(name, numbers):
    frame = table(300).sort_values("y").assign(**{name: numbers})
    assert name not in inputs_of(module_of(frame))
    with pytest.raises(PBPriorError, match=f"{name} only numbers the rows"):
        SplitDataModule.from_dataset((frame.drop(columns="y"), frame.y))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("depth", np.arange(300) ** 1.5),
        ("week", np.arange(300) // 9),
        ("hour", np.arange(300) % 24),
        ("t", np.arange(300)),
        ("clock", 2 * np.arange(300)),
        ("time", [f"{minute // 60}:{minute % 60:02}" for minute in range(300)]),
        ("date", pd.date_range("2024", periods=300).strftime("%d%b%Y")),
        ("date_of_birth", pd.date_range("1980", periods=300)),
    ],
)
def test_a_column_that_may_be_a_time_needs_an_answer(name, values):
    frame = table(300).assign(**{name: values})
    with pytest.raises(PBPriorError, match=rf"{name} may put .*data.time {name}.*time none"):
        module_of(frame)
    assert "do not drift, as declared" in module_of(frame, time="none").assumptions[-1]
    if name != "date":
        assert name not in inputs_of(module_of(frame, time=name))


DAYS = np.arange(420) // 7
DATES = pd.Timestamp("2024-01-01") + pd.to_timedelta(DAYS, "D")
LATE = np.where(np.arange(420) % 50 == 49, DAYS - 3, DAYS)
PANEL, MIXED = np.arange(420) % 60, np.random.default_rng(0).permutation(420)
IN_ORDER = {
    "dates": (DAYS, lambda frame: frame.assign(when=DATES)),
    "texts": (DAYS, lambda frame: frame.assign(when=DATES.strftime("%d/%m/%Y"))),
    "latest first": (DAYS[::-1], lambda frame: frame.assign(when=DATES[::-1])),
    "index": (DAYS, lambda frame: frame.set_axis(DATES)),
    "unix": (DAYS, lambda frame: frame.assign(when=1_700_000_000 + 86400 * DAYS)),
    "late entries": (LATE, lambda frame: frame.assign(day=DATES[7 * LATE])),
    "shuffled": (DAYS[MIXED], lambda frame: frame.assign(when=DATES).iloc[MIXED]),
    "panel": (PANEL, lambda frame: frame.assign(when=DATES[7 * PANEL])),
}


@pytest.mark.parametrize("form", IN_ORDER)
@pytest.mark.parametrize("k", [0, 0.33, 0.999])
def test_a_table_in_order_of_time_is_split_by_it(form, k):
    days, dated = IN_ORDER[form]
    data = module_of(dated(table(420)))
    days, cut = days[data.order.numpy()], data.prior_size(k)
    assert days[:cut].max() < days[cut:].min()
    assert abs(cut - (42 + int(k * 378))) <= 8
    assert inputs_of(data) == ["x0", "x1", "x2", "x3"]


def test_time_can_be_named_or_declared_not_to_matter():
    frame = table(420).assign(when=DATES)
    shuffled = frame.sample(frac=1, random_state=0, ignore_index=True)
    assert module_of(shuffled).describe()["time"] is None
    assert module_of(shuffled, time="WHEN").describe([0.5])["time"]["since"] == ["2024-02-03"]
    assert module_of(frame, ignore="when").describe()["time"]
    declared = module_of(frame, time="none")
    assert declared.describe()["time"] is None
    assert "do not drift, as declared" in declared.assumptions[-1]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_dates_in_a_saved_index_with_no_name_split_the_rows_too(suffix, tmp_path):
    getattr(table(420).set_axis(DATES), f"to_{suffix}")(path := tmp_path / f"a.{suffix}")
    data = SplitDataModule(path, label="y")
    assert inputs_of(data) == ["x0", "x1", "x2", "x3"]
    assert data.describe([0.5])["time"]["since"] == ["2024-02-03"]


@pytest.mark.parametrize("minutes", [0, 1])
def test_rows_of_one_date_that_are_alike_are_one_group(minutes):
    (frame, who), when = visits(each=7), DATES + pd.to_timedelta(minutes * np.arange(420), "min")
    data = module_of(frame.iloc[who.argsort()].reset_index(drop=True).assign(when=when))
    assert (len(data.units), data.describe()["group"]) == (60, "when")


def test_days_of_very_different_sizes_do_not_become_groups_unasked():
    day = np.arange(60).repeat(np.where(np.arange(60) % 10, 3, 90))
    frame = table(60).iloc[day].reset_index(drop=True).assign(when=DATES[7 * day])
    frame.iloc[:, :4] += 0.1 * np.random.default_rng(0).normal(size=(len(day), 4))
    with pytest.raises(PBPriorError, match=r"--data\.group when"):
        module_of(frame)
    assert len(module_of(frame, group="when").units) == 60


def test_a_date_that_many_rows_lack_orders_no_split():
    with pytest.raises(PBPriorError, match="when may put"):
        module_of(table(420).assign(when=DATES.where(DAYS < 30)))


def test_a_group_goes_by_its_first_date():
    who = np.random.default_rng(0).integers(0, 150, 420)
    data = module_of(table(420).assign(when=DATES, patient=who), group="patient")
    first = pd.Series(DAYS).groupby(who).transform("min").to_numpy()
    first, cut = first[data.order.numpy()], data.prior_size(0.5)
    assert first[:cut].max() < first[cut:].min()


def test_the_guarantee_names_the_period_and_is_counted_again(cli, tmp_path):  # noqa: F811
    with_copies().iloc[-420:].assign(when=DATES).to_csv("log.csv", index=False)
    found = certified("log.csv", run_dir="run")
    said = "189 latest examples of log.csv (when from 2024-02-03 to 2024-02-29)"
    assert said in str(found) and said in (tmp_path / "run/report.html").read_text()
    assert cli("validate", "--run_dir", "run")[0] == 0
    assert len(pbprior.load("run").predict(table(5).drop(columns="y"))) == 5


def test_evaluate_counts_copies_both_ways_and_asks_about_identifiers(cli, tmp_path):  # noqa: F811
    def bound(frame, *options):
        frame.assign(guess=np.where(frame.x0 > 0, "yes", "no")).to_csv("a.csv", index=False)
        given = "evaluate --input a.csv --label y --prediction guess --claims error"
        code, out, err = cli(*given.split(), *options)
        return err if code else out.rpartition("at most ")[2].partition(" ")[0]

    assert bound(with_copies()) == bound(table(500)) != bound(with_copies(), "--independent=true")
    assert "repeat another row's" in bound(pd.concat([table(100)] * 4))
    frame, who = visits()
    assert "--group patient" in bound(frame.assign(patient=who))
    assert bound(frame.assign(patient=who), "--independent", "true") == bound(frame)
    days = table(420).assign(day=DATES)
    assert bound(days) == bound(table(420))
    assert "--group day" in bound(days.assign(x0=np.where((days.y == "yes") == DAYS % 2, 1, -1)))
    assert "marks rows for training" in bound(frame.assign(part=["train", "test"] * 150))
    drawn = frame.y[:20].sample(300, replace=True, random_state=0)
    with pytest.raises(PBPriorError, match="repeat another row's"):
        pbprior.evaluate(drawn, drawn)
    with pytest.raises(PBPriorError, match="patient looks like"):
        pbprior.evaluate(frame.y.set_axis(pd.Index(who, name="patient")), frame.y.tolist())


def test_the_bound_is_in_the_labels_units_and_about_the_network_that_ships(tmp_path):
    frame = table(400).assign(y=lambda frame: 1000 * frame.x0)
    risk, config = {"kind": "absolute_error", "limit": 5000}, {"headline": "gibbs"}
    data = frame.drop(columns="y").to_numpy("f4"), frame.y.to_numpy()
    found = certified(
        data, model=lambda: nn.Linear(4, 1), risk=risk, config=config, run_dir=tmp_path
    )
    shipped = pbprior.load(tmp_path, nn.Linear(4, 1)).certificate
    assert found.bound == shipped.bound == shipped.claims[0]["at_most"] > 100
    assert (found.classifier, found.k) == (shipped.classifier, shipped.k)
    assert found.rows[0].bound <= 1
    assert pbprior.evaluate(frame.y, frame.y + 200, risk=risk).bound > 200


@pytest.mark.parametrize("path", ["{}.png", "img_{}.png", "IMG_202401{0}_1200{0}.png"])
def test_images_that_are_merely_numbered_are_independent(path, tmp_path):
    rng = np.random.default_rng(0)
    for label, number in np.ndindex(2, 15):
        (tmp_path / "ab"[label]).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
        image.save(tmp_path / "ab"[label] / path.format(10 + number))
    (data := SplitDataModule(tmp_path)).require_independent()
    assert data.m == 30


def test_a_pair_is_read_again_with_the_group_that_was_found():
    frame, who = visits()
    pair = frame.drop(columns="y").assign(patient=who), frame.y
    first = SplitDataModule.from_dataset(pair, ignore="patient")
    again = SplitDataModule.from_dataset(pair, ignore="patient", stored=first.loaded.preprocessing)
    assert (again.m, again.sha256) == (60, first.sha256)
