import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ainode import notes
from ainode.cli.files import FlagLayout
from ainode.errors import AinodeError, InvalidInput
from ainode.notes import AinodeWarning
from ainode.tables import Layout
from ainode.tables.files import cells
from ainode.tables.files.reading import read_table
from ainode.tables.files.typed import Dialect
from ainode.tables.panel import Panel
from tests.support.paths import data_file

CLEAN = "id,date,value\n007,2024-01-12,1234.5\n007,2024-01-13,-2\nNA,2024-01-12,0.25\nNA,2024-01-13,4\n"
EXPECTED = {"007": {"2024-01-12": 1234.5, "2024-01-13": -2}, "NA": {"2024-01-12": 0.25, "2024-01-13": 4}}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def understood(path, encoding=None, sheet=None, **layout):
    panel = Panel(*read_table(path, FlagLayout(**layout), Dialect(encoding, sheet)))
    histories = [panel.history(*divmod(at, len(panel.targets))) for at in range(len(panel))]
    return {
        panel.block()[at].id: {str(time).removesuffix(" 00:00:00"): value for time, value in history.dropna().items()}
        for at, history in enumerate(histories)
    }


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "table"

    def read(content, **flags):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return understood(path, **flags)

    return read


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "grouped thousands": GERMAN.replace("1234", "1.234"),
    "money": CLEAN.replace("1234.5", '"$1,234.50"').replace(",-2", ",(2)"),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\r\n\r\n,,\r\n"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "title": "Sales, by shop\nExported;2024-02-01\n\n" + GERMAN,
    "units": CLEAN.replace("value\n", "value\n-,day,kWh\n"),
    "footer": CLEAN + "Total,,1236.75\nSource: tills\n",
    "repeated header": CLEAN.replace("-2\n", "-2\n# second export\nid,date,value\n"),
    "no header": CLEAN.partition("\n")[2],
    "row numbers": "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())),
    "notes": CLEAN.replace("\n", ",seen; signed\n").replace("value,seen; signed", "value,note"),
    "wide": "date,007,NA\n2024-01-12,1234.5,0.25\n2024-01-13,-2,4\n",
    "times across": "id,2024-01-11,2024-01-12,2024-01-13\n007,,1234.5,-2\nNA,,0.25,4\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    assert read(SAVED[form]) == EXPECTED


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%Y/%m/%d",
        "%Y%m%d",
        "%d-%b-%y",
        "%B %dth %Y",
        "%a %d %b %Y",
        "%m/%d/%y 12:00 AM",
        "%FT00:00:00.000",
    ],
)
def test_dates_in_any_spelling(read, spelling):
    text = CLEAN
    for day in ("2024-01-12", "2024-01-13"):
        text = text.replace(day, pd.Timestamp(day).strftime(spelling))
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "times"),
    [
        ("month,y\nJan-49,1\nFeb-49,2", ["1949-01-01", "1949-02-01"]),
        ("month,y\n2024.09,1\n2024.10,2", ["2024-09-01", "2024-10-01"]),
        ("period,y\n2024Q1,1\nQ2 2024,2", ["2024-01-01", "2024-04-01"]),
        ("week,y\n2024-W01,1\n2024-W02,2", ["2024-01-01", "2024-01-08"]),
        ("date;y\n01.01.2024;1\n01.02.2024;2", ["2024-01-01", "2024-02-01"]),
        ("date,y\n45292,1\n45293,2", ["2024-01-01", "2024-01-02"]),
        ("Year,Month,n\n2023,12,1\n2024,1,2", ["2023-12-01", "2024-01-01"]),
        ("Date,Time,n\n2024-01-01,09:00,1\n2024-01-01,09:30,2", ["2024-01-01 09:00:00", "2024-01-01 09:30:00"]),
        ("at,n\n2024-01-01T01:00Z,1\n2024-01-01T02:00Z,2", ["2024-01-01 01:00:00+00:00", "2024-01-01 02:00:00+00:00"]),
        ("code,2000,2005,2010\nA,,1,2", ["2005", "2010"]),
        ("year,n\n1999,1\n2000,2", ["1999", "2000"]),
        ("n\n1\n2", ["0", "1"]),
        ("1\n2", ["0", "1"]),
    ],
)
def test_other_kinds_of_time(read, text, times):
    assert list(read(text).values()) == [dict(zip(times, [1, 2], strict=True))]


@pytest.mark.parametrize("name", ["time", "Day", "period", "start_time"])
def test_day_numbers_under_a_vague_name_are_steps_and_that_is_said(read, name):
    with pytest.warns(AinodeWarning, match=f"'{name}' are read as steps.*day numbers"):
        assert list(read(f"{name},y\n45292,1\n45293,2", time=name).values()) == [{"45292": 1, "45293": 2}]


@pytest.mark.parametrize("name", ["step", "seconds", "time_s", "time step"])
def test_numbers_that_are_named_as_counts_are_not_taken_for_day_numbers(read, name):
    with notes.collected() as said:
        assert list(read(f"{name},y\n30000,1\n30001,2", time=name).values()) == [{"30000": 1, "30001": 2}]
    assert not [note for note in said if "day numbers" in note.text]


@pytest.mark.parametrize(
    ("content", "message", "flags", "expected"),
    [
        (
            "date,y\n01/01/2024,1\n01/02/2024,2",
            "Line 3: '01/02/2024'.*ambiguous.*--date-order dmy or --date-order mdy",
            {"date_order": "mdy"},
            {"2024-01-01": 1, "2024-01-02": 2},
        ),
        (
            "date,y\n24-01-15,1\n24-01-16,2",
            "Line 2: '24-01-15'.*--date-order ymd",
            {"date_order": "ymd"},
            {"2024-01-15": 1, "2024-01-16": 2},
        ),
        ("t;y\n1;987\n2;1.234", r"Line 3: '1\.234' in column 'y'.*--decimal", {"decimal": ","}, {"1": 987, "2": 1234}),
        ('t,y\n1,"1,234"\n2,5', "Line 2: '1,234' in column 'y'.*--decimal", {"decimal": "."}, {"1": 1234, "2": 5}),
        ("Monat;y\nJanuar 2024;1\nFebruar 2024;2", "'Januar 2024'.*--time", {"time": ""}, {"0": 1, "1": 2}),
        ("t,°C\n1,3\n2,4".encode("cp1252"), "--encoding cp1252", {"encoding": "cp1252"}, {"1": 3, "2": 4}),
        ("t,y\n1,3\n2,4".encode("utf-16-le"), "--encoding utf-16-le", {"encoding": "utf-16-le"}, {"1": 3, "2": 4}),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(read, content, message, flags, expected):
    with pytest.raises(InvalidInput, match=message):
        read(content)
    assert read(content, **flags) == {None: expected}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("date,value\n", "no rows"),
        ("Title\n\n" + CLEAN.replace("0.25", "#DIV/0!"), "Line 6: '#DIV/0!' in column 'value'"),
        (CLEAN.replace("1234.5", "1234,5"), "Line 2 has more cells than the header"),
        (CLEAN.replace("0.25", "0,2,5"), "Line 4 has more cells than the header"),
        (CLEAN.replace("2024-01-13,4", "2024-02-30,4"), "Line 5: '2024-02-30' in column 'date' is not a date"),
        (CLEAN.replace("007,2024-01-12", "007,soon"), "Line 2: 'soon' in column 'date' is not a date"),
        ("id,01/02/2024,01/03/2024,01/04/2024\na,1,2,3\nb,4,5,6", "The header: '01/02/2024'.*--date-order"),
        (CLEAN.replace("0.25", '"0.25'), "Line 4: a quotation mark is never closed"),
        ("date,y\n13/01/2024,1\n01/14/2024,2", "Line 3: '01/14/2024'.*another order"),
        (CLEAN.replace("id,", "value,"), "Two columns are called 'value'"),
        (b"PK\x03\x04 cut short", "Cannot read"),
        (b"PAR1 cut short", "Cannot read"),
    ],
)
def test_a_broken_file_is_explained(read, content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content)


@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.sampled_from([*',;"\n\r\t\0-.:9é', "", "1e999"])), max_size=6))
def test_damage_gives_a_table_or_our_own_error(read, edits):
    text = CLEAN
    for at, replacement in edits:
        text = text[:at] + replacement + text[at + 1 :]
    try:
        table = read(text)
    except AinodeError as error:
        table = error.message
    assert table


def test_ids_stay_as_typed_even_when_they_only_show_it_late(read, monkeypatch):
    monkeypatch.setattr(cells, "BLOCK_CELLS", 1)
    rows = [f"{store},{step},{step}.5" for store in ("9", "10", "011") for step in range(150)]
    table = read("\n".join(["store,step,sales", *rows]))
    assert list(table) == ["9", "10", "011"]
    assert table["011"]["149"] == 149.5


def test_ids_that_differ_by_a_slip_get_a_warning(read):
    with pytest.warns(AinodeWarning, match="'NA' and 'na' look alike"):
        assert list(read(CLEAN.replace("NA,2024-01-13", "na,2024-01-13"))) == ["007", "NA", "na"]


@pytest.mark.parametrize("dates", [str, pd.Timestamp, lambda text: pd.Timestamp(text).date()])
def test_parquet_and_worksheets(tmp_path, dates):
    rows = [(id, dates(day), value) for id, days in EXPECTED.items() for day, value in days.items()]
    frame = pd.DataFrame(rows, columns=["id", "date", "value"])
    frame.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["Sales by shop"]}).to_excel(book, sheet_name="Cover", index=False)
        frame.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
    assert understood(tmp_path / "t.parquet") == understood(tmp_path / "t.xlsx") == EXPECTED
    with pytest.raises(InvalidInput, match="The sheets are 'Cover', 'Data'"):
        understood(tmp_path / "t.xlsx", sheet="Plan")


@pytest.mark.parametrize(
    ("name", "repeated", "freq", "lengths", "missing"),
    [
        ("ETTh1.csv", None, "h", [17420] * 7, 0),
        ("electricity-short-with-ex-vars.csv", None, "h", [1680] * 4, 0),
        ("example_air_passengers.csv", None, "MS", [144], 0),
        ("example_yosemite_temps.csv", None, "5min", [18721], 12),
        (
            "machine_temperature_system_failure.csv",
            "2014-01-07 02:00:00.*--freq 5min --aggregate mean",
            "5min",
            [22683],
            0,
        ),
        (
            "ec2_disk_write_bytes_1ef3de.csv",
            "2014-03-09 03:00:00.*clocks changed.*--aggregate last",
            "5min",
            [4730],
            12,
        ),
    ],
)
def test_public_data_sets(name, repeated, freq, lengths, missing):
    layout = FlagLayout()
    if repeated:
        with pytest.raises(InvalidInput, match=f"repeated timestamp {repeated}"):
            understood(data_file(name))
        layout = FlagLayout(freq="5min", aggregate="mean")
    panel = Panel(*read_table(data_file(name), layout, Dialect()))
    assert (panel.calendar.name, list(panel.lengths)) == (freq, lengths)
    assert sum(np.isnan(series.values).sum() for series in panel.block()) == missing


def test_a_year_and_a_week_are_one_time(read):
    rows = "".join(f"{year},{week},{week / 2}\n" for year in (2021, 2022, 2023) for week in range(1, 53))
    (cases,) = read(f"year,week,cases\n{rows}").values()
    assert (len(cases), cases["2021-01-04"], cases["2023-12-25"]) == (156, 0.5, 26)


@pytest.mark.parametrize("sale", [lambda at: at + 0.5, lambda at: at % 7], ids=["fractions", "counts"])
def test_a_numeric_id_may_come_last(read, sale):
    rows = [(f"2024-01-{1 + at // 2:02}", sale(at), 1 + at % 2) for at in range(40)]
    stores = read("date,sales,store\n" + "".join(f"{day},{sales},{store}\n" for day, sales, store in rows))
    assert stores == {str(one): {day: sales for day, sales, store in rows if store == one} for one in (1, 2)}


def test_years_across_the_header_hold_numbers_however_few(read):
    table = "geo,2000,2001,2002\nAT,:,2,3\nBE,:,5,6\nCZ,7,8,9\n"
    assert [list(each.values()) for each in read(table).values()] == [[2, 3], [5, 6], [7, 8, 9]]
    with pytest.raises(InvalidInput, match="Line 2: 'secret' in column '2000' is not a finite number"):
        read(table.replace(":", "secret"))


@pytest.mark.parametrize(("ids", "index"), [(["b", "a"], ["id", "day"]), ([b"\xff", b"\xfe"], None)])
def test_parquet_ids_come_in_order_from_a_saved_index_or_as_bytes(tmp_path, ids, index):
    days = np.tile(pd.date_range("2024-01-01", periods=3), 2)
    frame = pd.DataFrame({"id": [ids[0]] * 3 + [ids[1]] * 3, "day": days, "y": np.arange(6.0)})
    (frame.set_index(index) if index else frame).to_parquet(tmp_path / "in.parquet", row_group_size=2)
    table = read_table(tmp_path / "in.parquet", Layout(), Dialect())
    assert list(Panel(table.frame, table.layout).keys["id"]) == sorted(ids)
