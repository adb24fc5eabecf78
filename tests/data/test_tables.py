import gzip
import io
import math
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch

from pbprior import PBPriorError, SplitDataModule
from pbprior.certificate.migrate import preprocessing as migrated
from pbprior.data import cells
from pbprior.data.readers import new_inputs
from pbprior.data.reading import Reading
from pbprior.data.split import Shuffle
from pbprior.data.tables import shape


def clean_frame(rows=200):
    rng = np.random.default_rng(0)
    size = (rng.lognormal(6, 2, rows) * rng.choice([1, -1], rows)).round(2)
    size[::7] = np.nan
    return pd.DataFrame(
        {
            "Größe": size,
            "count": rng.integers(0, 5, rows),
            "town": rng.choice(["Zürich", "a, b", "x;y"], rows),
            "flag": rng.random(rows) < 0.5,
            "Kind": rng.choice(["café", "none", "=1+1"], rows),
        }
    )


def load(path, **options):
    return SplitDataModule(str(path), **{"label": "Kind"} | options).loaded


def inputs(examples):
    return examples.inputs(torch.arange(len(examples)))


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


def padded(frame):
    return csv(frame.map(lambda v: f" {v}\u00a0 ").rename(columns=lambda name: f" {name} "))


def grouped(frame):
    german = frame["Größe"].map(lambda v: f"{v:,.2f}".translate(str.maketrans(",.", ".,")))
    return csv(frame.assign(Größe=german), sep=";")


def zipped(text):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", text)
    return content.getvalue()


def with_title_sheet(frame, path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    sheet.append(["Survey"])
    sheet.append([])
    for row in [frame.columns, *frame.astype(object).where(frame.notna(), None).values]:
        sheet.append([None, *row])
        sheet.cell(sheet.max_row, 6).data_type = "s"
    sheet.cell(9, 9).value = "a note beside the table"
    sheet.cell(3, 16384).number_format = "0.0"
    book.save(path)


SAVED_AS = {
    "semicolons and decimal commas": lambda f: csv(f, sep=";", decimal=",").encode(),
    "quoted decimal commas": lambda f: csv(f, decimal=",").encode(),
    "thousands": lambda f: grouped(f).encode(),
    "tabs in UTF-16": lambda f: csv(f, sep="\t").encode("utf-16"),
    "byte-order mark": lambda f: csv(f).encode("utf-8-sig"),
    "Windows": lambda f: csv(f, lineterminator="\r\n").encode(),
    "title": lambda f: ("Survey; 2026\nKind,of report\n\n" + csv(f)).encode(),
    "empty rows": lambda f: csv(f).replace("\n", "\n\n,,,,\n").encode(),
    "stray spaces": lambda f: padded(f).encode(),
    "upper-case header": lambda f: csv(f.rename(columns={"Kind": "KIND"})).encode(),
    "NA": lambda f: csv(f, na_rep="NA").encode(),
    "reordered": lambda f: csv(f[f.columns[::-1]]).encode(),
    "joined files": lambda f: (csv(f[:90]) + csv(f[90:])).encode(),
    "row index": lambda f: f.to_csv().encode(),
    "parquet": lambda f: f.to_parquet(),
    "gzip": lambda f: gzip.compress(csv(f).encode()),
    "zip": lambda f: zipped(csv(f)),
    "JSON Lines": lambda f: f.to_json(orient="records", lines=True).encode(),
    "spaces around quotes": lambda f: csv(f, quoting=1).replace('","', '" , "').encode(),
    "a separator after some rows": lambda f: csv(f).replace("é\n", "é,\n").encode(),
    "a line break in a cell": lambda f: csv(f.replace("a, b", "a,\nb")).encode(),
    "a currency": lambda f: csv(f.assign(count=f["count"].map("₹{}".format))).encode(),
}


@pytest.mark.filterwarnings("ignore:.*no name")
@pytest.mark.parametrize("how", [*SAVED_AS, "xlsx"])
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, how):
    frame = clean_frame()
    (tmp_path / "clean.csv").write_text(csv(frame), encoding="utf-8")
    if how == "xlsx":
        with_title_sheet(frame, tmp_path / "saved")
    else:
        (tmp_path / "saved").write_bytes(SAVED_AS[how](frame))
    clean, saved = load(tmp_path / "clean.csv"), load(tmp_path / "saved")
    assert saved.classes == clean.classes == ("=1+1", "café", "none")
    assert saved.preprocessing["columns"] == clean.preprocessing["columns"]
    assert saved.train.sha256() == clean.train.sha256()
    assert torch.equal(inputs(saved.train), inputs(clean.train))
    assert inputs(clean.train).shape == (200, 1 + 2 + 2 + 3)


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("1,234.5", "point", 1234.5),
        ("1.234,5", "comma", 1234.5),
        ("1 234,5", "comma", 1234.5),
        ("12,34,567", "point", 1234567),
        ("−1,5E-2", "comma", -0.015),
        ("($1,200)", "point", -1200),
        ("12.5 %", "point", 0.125),
        (".5", "point", 0.5),
        ("1,5", "point", None),
        ("0,123", "point", None),
        ("1_000", "point", None),
        ("2026-01-02", "point", None),
        ("-Inf", "point", math.inf),
    ],
)
def test_numbers(cell, decimal, value):
    assert cells.number(cell, decimal) == value


def test_preprocessing_sees_only_the_rows_set_aside(tmp_path):
    frame = clean_frame()
    (tmp_path / "a.csv").write_text(csv(frame), encoding="utf-8")
    rest = Shuffle().order(200).numpy()[20:]
    frame.loc[rest, ["Größe", "count", "town"]] = [1e9, None, "Elsewhere"]
    (tmp_path / "b.csv").write_text(csv(frame), encoding="utf-8")
    first, second = (SplitDataModule(str(tmp_path / n), label="Kind") for n in ("a.csv", "b.csv"))
    assert first.loaded.preprocessing == second.loaded.preprocessing
    assert second.loaded.train.values.isfinite().all()
    assert (first.m, len(first.bound_set(0)), len(first.prior_set(0.5))) == (180, 180, 110)


def edited(column, row, value):
    def edit(frame):
        frame = frame.astype(object)
        frame.loc[row, column] = value
        return csv(frame)

    return edit


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (csv, {"label": "class"}, "class, which is missing.*Größe, count, town, flag, Kind"),
        (csv, {"label": None}, r"--data\.label.*Größe, count"),
        (csv, {"ignore": ["id"]}, "id, which is missing"),
        (csv, {"ignore": ["größe", "count", "town", "flag"]}, "No column is left"),
        (edited("Kind", 5, ""), {}, "empty in 1 rows.*row 7"),
        (edited("Kind", 5, "CAFÉ."), {}, r"Spell a class one way.*--data\.case_sensitive"),
        *(
            (edited("Kind", 5, word), {}, f"missing.*row 7 .{word}")
            for word in ("N/A", "null", "-", "NA", "None")
        ),
        (lambda f: csv(f[:9].replace("a, b", "a\nb")) + "\n1,2\n", {}, "has 2 cells"),
        (lambda f: csv(f.assign(town=["13/1/2026", "1/13/2026"] * 100)), {}, "in one order"),
        (lambda f: "c," * 12_000 + "Kind\n" + "1," * 12_000 + "a\n", {}, "12,001 columns"),
        (lambda f: csv(f.assign(Kind=["0", "1", "NA", "1"] * 50)), {}, "empty in 50 rows"),
        (lambda f: csv(f.assign(Kind=["1.1", "1.10"] * 100)), {}, "both 1.1 and 1.10"),
        (edited("Kind", slice(None), "a"), {}, "single class"),
        (lambda f: csv(f.assign(Kind=np.linspace(0, 1, 200))), {}, "looks continuous"),
        (edited("Größe", 3, "inf"), {}, "Größe has an infinite value in row 5"),
        (edited("count", 3, "three"), {}, "count holds numbers, but row 5 has 'three'"),
        (edited("Größe", 3, "1,5"), {}, "two decimal marks"),
        (lambda f: csv(f.assign(Größe="1,234"), sep=";"), {}, r"--data\.decimal"),
        (lambda f: csv(f[:12]), {}, "too few for any bound"),
        (lambda f: csv(f[:0]), {}, "too few for any bound"),
        (lambda f: "", {}, "is empty"),
        (lambda f: csv(f) + "1,2\n", {}, "line 202 has 2 cells"),
        (lambda f: csv(f) + "#1042,2\n", {}, "line 202 has 2 cells"),
        (lambda f: csv(f[:3], header=False) + csv(f[3:]), {}, "line 1 looks like a row of data"),
        (lambda f: csv(f) + "Total,400,,,x\n", {}, "row 202 has 'Total'"),
        (lambda f: csv(f) + '"1,2,3,4,5\n', {}, "quotation marks"),
        (lambda f: csv(f.rename(columns={"town": "COUNT"})), {}, "several columns named count"),
        (lambda f: "PAR1 cut short", {}, "as Parquet"),
        (lambda f: "PK\x03\x04 cut short", {}, "as xlsx"),
    ],
)
def test_bad_tables_are_named(tmp_path, text, options, message):
    (tmp_path / "t.csv").write_text(text(clean_frame()), encoding="utf-8")
    with pytest.raises(PBPriorError, match=message):
        load(tmp_path / "t.csv", **options)


def test_options_settle_what_the_file_leaves_open(tmp_path):
    frame = clean_frame().assign(Größe="1,234", town="Москва").replace("café", "кафе")
    path = tmp_path / "t.csv"
    path.write_text(csv(frame.rename(columns={"Größe": "size"}), sep=";"), encoding="cp1251")
    source = load(path, decimal="comma", encoding="cp1251", categorical=["COUNT"], ignore=["flag"])
    count, size, town = source.preprocessing["columns"]
    assert set(count["categories"]) <= set("01234")
    assert size["scaling"]["centre"] == 1.234
    assert town["categories"] == ["Москва"]


def test_a_row_number_and_an_identifier_are_pointed_out(tmp_path):
    frame = clean_frame().assign(row=range(200), who=[f"p{i}" for i in range(200)])
    (tmp_path / "t.csv").write_text(csv(frame), encoding="utf-8")
    with (
        pytest.warns(UserWarning, match="number the rows: row"),
        pytest.warns(UserWarning, match="text: who"),
    ):
        load(tmp_path / "t.csv")


def test_a_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shape, "MOST_CELLS", 900)
    (tmp_path / "t.csv").write_text(csv(clean_frame()), encoding="utf-8")
    with pytest.raises(PBPriorError, match="The limits are"):
        load(tmp_path / "t.csv")


def test_a_new_file_that_leaves_the_decimal_mark_open_follows_the_training_file(tmp_path):
    (tmp_path / "t.csv").write_text(csv(clean_frame()[["Größe", "Kind"]], decimal=","), "utf-8")
    (tmp_path / "new.csv").write_text('Größe,x\n"1,234",a\n', "utf-8")
    new, _ = new_inputs.read(
        tmp_path / "new.csv", load(tmp_path / "t.csv").preprocessing, Reading()
    )
    assert new.identities.tolist() == [[1.234]]


def saved(tmp_path, frame, name="t.csv", **options):
    (tmp_path / name).write_text(csv(frame, **options), "utf-8")
    return tmp_path / name


def column(source, name):
    return next(c for c in source.preprocessing["columns"] if c["name"] == name)


def test_a_label_may_be_named_like_one_of_its_classes(tmp_path):
    frame = pd.DataFrame({"x": np.arange(99) % 7, "spam": ["ham"] * 40 + ["spam"] * 59})
    (tmp_path / "t.csv").write_text(frame.to_csv())
    with pytest.warns(UserWarning, match="no name"):
        source = load(tmp_path / "t.csv", label="spam")
    assert (len(source.train), source.preprocessing["names"]) == (99, ["x"])


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d %H:%M", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y", "%b %d, %Y", "%d-%b-%y"],
)
def test_a_date_is_its_day_since_1970_in_any_spelling(tmp_path, form):
    days = np.random.default_rng(0).integers(19_000, 20_000, 200)
    frame = clean_frame()[["Kind"]].assign(day=pd.to_datetime(days, unit="D"))
    frame.to_parquet(tmp_path / "t.parquet")
    source, spelled = load(tmp_path / "t.parquet"), saved(tmp_path, frame, date_format=form)
    for examples in (
        source.train,
        load(spelled).train,
        new_inputs.read(spelled, load(spelled).preprocessing, Reading())[0],
    ):
        assert examples.identities[:, 0].tolist() == days.tolist()


def test_a_date_that_could_be_two_is_never_guessed(tmp_path):
    frame = clean_frame()[["Kind"]].assign(day=["01/02/1970", "01/01/1970"] * 100)
    for mark in "./":
        with pytest.raises(PBPriorError, match=r"--data\.date_order"):
            load(saved(tmp_path, frame.assign(day=frame["day"].str.replace("/", mark))))
    assert load(tmp_path / "t.csv", date_order="dmy").train.identities[0] == 31
    stored = load(saved(tmp_path, frame.assign(day=["1970-01-01", "1970-02-01"] * 100), "iso.csv"))
    with pytest.raises(PBPriorError, match=r"--data\.date_order"):
        new_inputs.read(tmp_path / "t.csv", stored.preprocessing, Reading())


def test_units_are_numbers_and_leading_zeros_are_codes(tmp_path):
    kilos = np.random.default_rng(0).integers(400, 990, 200) / 10
    frame = clean_frame()[["Kind"]].assign(
        mass=[f"{k} kg" for k in kilos], zip=["02134", "94110"] * 100
    )
    source = load(saved(tmp_path, frame))
    assert source.train.identities[:, 0].tolist() == kilos.tolist()
    assert len(column(source, "zip")["categories"]) == 2
    resaved = frame.assign(zip=frame["zip"].astype(int))
    new, _ = new_inputs.read(resaved, source.preprocessing, Reading())
    assert torch.equal(inputs(new), inputs(source.train))


def test_a_column_of_rare_texts_is_said_to_be_lost(tmp_path):
    frame = clean_frame(2000).assign(town=[f"t{n % 900}" for n in range(2000)])
    with pytest.warns(UserWarning, match="town is mostly lost"):
        load(saved(tmp_path, frame))


def test_no_row_is_dropped_in_silence_and_total_loss_is_a_row(tmp_path):
    (tmp_path / "t.csv").write_text(
        csv(clean_frame()[["town", "Kind"]]) + "#1\nTotal loss,café\n", "utf-8"
    )
    with pytest.warns(UserWarning, match="begin with #, first on line 202"):
        assert len(load(tmp_path / "t.csv").train) == 201


def test_text_is_unicode_unless_its_encoding_is_named(tmp_path):
    text = csv(clean_frame()[["count", "Kind"]].assign(note="\x1b[32mok\x1b[0m"))
    for encoding in ("utf-8", "utf-16-le", "utf-32"):
        (tmp_path / "t.csv").write_text(text, encoding)
        assert "café" in load(tmp_path / "t.csv").classes
    (tmp_path / "t.csv").write_text(text, "cp1252")
    with pytest.raises(PBPriorError, match=r"in Unicode.*--data\.encoding"):
        load(tmp_path / "t.csv")
    assert "café" in load(tmp_path / "t.csv", encoding="cp1252").classes


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda rows: [*rows[:9], rows[0], *rows[9:]], "1 copies of t.csv's header, from line 10"),
        (lambda rows: [*rows[:9], "", ",", *rows[9:]], "1 empty rows of t.csv, from line 11"),
        (lambda rows: ["Exported,2026-01-02", *rows], "on line 2. The titles above it are left"),
    ],
)
def test_a_row_that_is_left_out_is_named(tmp_path, change, warning):
    rows = csv(clean_frame()[["count", "Kind"]]).splitlines()
    (tmp_path / "t.csv").write_text("\n".join(change(rows)), "utf-8")
    with pytest.warns(UserWarning, match=warning):
        assert len(load(tmp_path / "t.csv").train) == 200


def test_a_last_row_that_begins_with_total_is_an_example(tmp_path):
    frame = clean_frame()[["town", "Größe", "Kind"]]
    frame.loc[199, ["town", "Größe"]] = ["Total waste of money", np.nan]
    assert len(load(saved(tmp_path, frame)).train) == 200


def test_formulas_with_no_value_are_pointed_out(tmp_path):
    frame = clean_frame()[["count", "town", "Kind"]]
    stored = load(saved(tmp_path, frame)).preprocessing
    new = pd.DataFrame({"count": [1, "=1+1"], "town": "Zürich"})
    new.to_excel(tmp_path / "new.xlsx", index=False)
    with pytest.raises(PBPriorError, match="formulas with no stored value, first in A3"):
        new_inputs.read(tmp_path / "new.xlsx", stored, Reading())


def test_long_integers_stay_exact_as_labels_and_groups(tmp_path):
    rows = np.arange(200, dtype=np.uint64)
    frame = pd.DataFrame({"x": rows % 7, "Kind": 2**63 + rows % 2, "who": 2**60 + rows // 2})
    frame.to_parquet(tmp_path / "t.parquet")
    in_memory = SplitDataModule.from_dataset(frame, label="Kind", group="who").loaded
    for source in (load(tmp_path / "t.parquet", group="who"), in_memory):
        assert source.classes == (str(2**63), str(2**63 + 1))
        assert source.groups.tolist() == (rows // 2).tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_earlier_run_keeps_the_labels_and_the_rows_that_it_accepted(tmp_path):
    frame = clean_frame()[["count", "Kind"]]
    stored = load(saved(tmp_path, frame)).preprocessing
    frame.loc[200] = frame["count"].sum(), "Total"
    path = saved(tmp_path, frame.replace("none", "N/A"))
    with pytest.raises(PBPriorError, match="missing or empty"):
        load(path, stored=migrated(stored | {"profile": {}}))
    earlier = load(path, stored=migrated(stored | {"reader": 2}))
    assert {"N/A", "Total"} < set(earlier.classes)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_first_format_took_the_widest_row_for_the_header(tmp_path):
    stored = load(saved(tmp_path, clean_frame()[["count", "Kind"]])).preprocessing
    (tmp_path / "new.csv").write_text("count,as of May,\ncount,a,b\n3,x,y\n4,x,y\n")
    assert new_inputs.read(tmp_path / "new.csv", migrated(stored), Reading())[1] == [3, 4]


def test_an_ignored_column_of_a_parquet_file_may_stay_unread(tmp_path):
    clean_frame().to_parquet(tmp_path / "t.parquet")
    assert "town" not in load(tmp_path / "t.parquet", ignore="town").preprocessing["names"]


def test_options_pick_a_sheet_and_keep_classes_apart(tmp_path):
    frame = clean_frame()[["count"]].assign(Kind=["hid", "hId"] * 100)
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        frame[:50].to_excel(book, sheet_name="Old", index=False)
        frame.to_excel(book, sheet_name="2026", index=False)
    with pytest.raises(PBPriorError, match=r"Old, 2026 all fit.*--data\.sheet"):
        load(path)
    source = load(path, sheet="2026", case_sensitive=True)
    assert (len(source.train), source.classes) == (200, ("hId", "hid"))


def test_categories_take_memory_by_the_column_and_not_by_the_input(tmp_path):
    towns = np.random.default_rng(0).integers(0, 50, 3000)
    source = load(
        saved(tmp_path, clean_frame(3000)[["Kind"]].assign(town=[f"t{n}" for n in towns]))
    )
    known = column(source, "town")["categories"]
    expected = [[f"t{n}" == name for name in known] for n in towns]
    assert torch.equal(inputs(source.train), torch.tensor(expected).float())
    assert source.train.values.shape == (3000, 1)


@pytest.mark.parametrize("sign", "₹£₩")
def test_any_currency_sign_in_utf_8_is_an_amount(tmp_path, sign):
    frame = clean_frame()[["count", "Kind"]].replace("café", "tea")
    (tmp_path / "plain.csv").write_text(csv(frame), "utf-8")
    frame["count"] = sign + frame["count"].astype(str)
    (tmp_path / "signs.csv").write_text(csv(frame), "utf-8")
    assert torch.equal(*(inputs(load(tmp_path / f).train) for f in ("plain.csv", "signs.csv")))


def test_a_table_of_12001_columns_is_refused(tmp_path):
    frame = pd.DataFrame(np.eye(30, 12_000, dtype=int)).assign(Kind=["a", "b"] * 15)
    (tmp_path / "t.csv").write_text(csv(frame))
    with pytest.raises(PBPriorError, match="12,001 columns"):
        load(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("trained", "new", "option"),
    [
        ("a;Kind\n" + "1,5;x\n2,5;y\n" * 30, "a,b\n1.234,1\n", "decimal"),
        ("a,Kind\n" + "12.31.2020,x\n01.30.2020,y\n" * 30, "a,b\n01.02.2020,1\n", "date_order"),
    ],
    ids=["decimal", "date"],
)
def test_a_new_file_that_may_not_follow_the_training_file_is_asked_about(
    tmp_path, trained, new, option
):
    (tmp_path / "t.csv").write_text(trained)
    (tmp_path / "new.csv").write_text(new)
    preprocessing = load(tmp_path / "t.csv").preprocessing
    with pytest.raises(PBPriorError, match=f"--data.{option}"):
        new_inputs.read(tmp_path / "new.csv", preprocessing, Reading())
