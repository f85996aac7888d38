"""The same records give the same values, whatever their format."""

import csv
import datetime as dt
import io
import json
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from unittest.mock import patch
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_record_files import read

import raystorm as rs
from raystorm import trident
from raystorm.connectors.decoders import Decode
from raystorm.data import codecs
from raystorm.testing import Simulation

SOURCES = {"jsonl": rs.JsonLinesFiles, "csv": rs.CsvFiles, "parquet": rs.ParquetFiles}
every_format = pytest.mark.parametrize("form", SOURCES)


def encoded(form, records):
    if form == "jsonl":
        return "".join(json.dumps(record) + "\n" for record in records).encode()
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), out := io.BytesIO())
        return out.getvalue()
    writer = csv.DictWriter(text := io.StringIO(newline=""), list(records[0]))
    writer.writeheader()
    for record in records:
        writer.writerow(
            {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in record.items()}
        )
    return text.getvalue().encode()


def save(folder, form, records):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"part.{form}").write_bytes(encoded(form, records))


FOLDERS = {
    "land=a%2Fb/day=2024-03-25/k=07": [{"n": 1}],
    "land=__HIVE_DEFAULT_PARTITION__/day=2024-03-26/k=8": [{"n": 2, "k": 9}],
}
IN_FOLDERS = {"n": int, "land": str | None, "day": dt.date, "k": int}
FROM_FOLDERS = [(1, "a/b", dt.date(2024, 3, 25), 7), (2, None, dt.date(2024, 3, 26), 9)]


@every_format
def test_folders_give_the_fields_that_records_lack(tmp_path, form):
    for folder, records in FOLDERS.items():
        save(tmp_path / folder, form, records)
    assert sorted(read(SOURCES[form](tmp_path, emits=IN_FOLDERS))) == FROM_FOLDERS
    with pytest.raises(rs.InputError, match=r"part\..*folder's field 'day' is declared int"):
        read(SOURCES[form](tmp_path, emits={"n": int, "day": int}))


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_folders_give_fields_to_records_that_are_decoded_later(tmp_path, form):
    for folder, records in FOLDERS.items():
        save(tmp_path / folder, form, records)
    source, app = SOURCES[form](tmp_path, emits=IN_FOLDERS), trident.Topology("t")
    rows = app.stream(source.raw()).flat_map(source.decoder())
    with Simulation(app, collect=[rows]) as simulation:
        simulation.drain()
        assert sorted(simulation.output(rows)) == FROM_FOLDERS


@every_format
def test_folders_on_s3_give_fields(moto_server, form):
    bucket = moto_server.new_bucket()
    for folder, records in FOLDERS.items():
        with moto_server.client().open_output_stream(f"{bucket}/{folder}/part") as out:
            out.write(encoded(form, records))
    source = SOURCES[form](f"s3://{bucket}", emits=IN_FOLDERS, s3=moto_server.s3())
    assert sorted(read(source)) == FROM_FOLDERS


def values(folder, form, kind, given, max_rows=1000, **options):
    save(folder, form, [{"n": n, "v": value} for n, value in enumerate(given)])
    source = SOURCES[form](folder, emits={"n": int, "v": kind}, **options)
    return [row.v for row in read(source, max_rows=max_rows)]


NOON = dt.datetime(2024, 3, 25, 12, tzinfo=dt.UTC)
USER = {"id": int, "land": str | None}
MILLIS = pa.timestamp("ms", "UTC")


@every_format
@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (int | None, ["101", "-7", "", "NA", "41.0"], [101, -7, None, None, 41]),
        (int, [41.0, 7.0], [41, 7]),
        (float, ["3.14", "1.234", "1e3"], [3.14, 1.234, 1000.0]),
        (Decimal, [0.1, 19.99], [Decimal("0.1"), Decimal("19.99")]),
        (Decimal | None, ["0.10", "-19", "n/a"], [Decimal("0.1"), -19, None]),
        (bool, ["yes", "False"], [True, False]),
        (bool, [1, 0], [True, False]),
        (dt.date, ["25.3.2024", "March 25, 2024", "20240325"], [NOON.date()] * 3),
        (
            dt.datetime,
            ["25/03/2024 13:00", "2024-03-25 13:00:00", "Mon, 25 Mar 2024 12:00:00 GMT"],
            [NOON] * 3,
        ),
        (
            dt.datetime,
            ["2024-03-25 13:00", "2024-07-01 14:00"],
            [NOON, NOON.replace(month=7, day=1)],
        ),
        (dt.datetime, ["2050-07-01 14:00"], [NOON.replace(2050, 7, 1)]),
        (dt.datetime, ["2024-03-25T12:00:00.000001999Z"], [NOON.replace(microsecond=1)]),
        (MILLIS, [1711368000123], [NOON.replace(microsecond=123000)]),
        (MILLIS, ["1711368000000", "2024-03-25T12:00:00Z"], [NOON] * 2),
        (pa.timestamp("s", "UTC"), [1711368000.75], [NOON]),
        (pa.timestamp("us", "UTC"), [1711368000000001], [NOON.replace(microsecond=1)]),
        (pa.timestamp("ns", "UTC"), [1711368000000001000], [NOON.replace(microsecond=1)]),
        (
            list[USER] | None,
            [[{"extra": 1.5, "id": "7"}], None, []],
            [[{"id": 7, "land": None}], None, []],
        ),
        ({"a": {"b": int | None}}, [{"a": {"c": 1}}], [{"a": {"b": None}}]),
    ],
)
def test_values_are_converted_alike(tmp_path, form, kind, given, expected):
    assert values(tmp_path, form, kind, given, time_zone="Europe/Paris") == expected
    if form == "jsonl":
        messages = pa.array([json.dumps({"v": value}).encode() for value in given])
        decode = Decode({"v": kind}, time_zone="Europe/Paris")
        batch = decode.execute(pa.record_batch({"value": messages}))
        assert [row.v for row in decode.emits.rows(batch)] == expected


@every_format
@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (int, [1.0, 1.5], "is declared int but got '?1.5"),
        (dt.datetime | None, [None, 1711368000], ".* declare its unit"),
        (dt.datetime | None, [None, "2024-03-25 12:00"], ".* time_zone="),
        (dt.date, ["25/03/2024", "01.02.x"], "is declared date"),
        (Decimal, ["1", "9" * 21], "is declared Decimal"),
        (MILLIS, [0, 10**18], "is declared timestamp"),
        ({"a": int, "b": int}, [{"a": 1, "b": 1}, {"a": 1}], "has a member 'b' that"),
    ],
)
def test_values_are_refused_alike(tmp_path, form, kind, given, message):
    place = {"jsonl": "line 2", "csv": "line 3", "parquet": "row 2"}[form]
    with pytest.raises(rs.InputError, match=f"{place}: field 'v' {message}"):
        values(tmp_path, form, kind, given)


@dataclass
class Buyer:
    name: str
    land: str | None = "NO"


@dataclass
class Order:
    buyer: Buyer
    currency: str = "USD"
    note: str | None = "none given"
    tags: list[str] = field(default_factory=list)


@every_format
def test_a_missing_field_takes_its_default_and_a_null_does_not(tmp_path, form):
    save(tmp_path / "a", form, [{"buyer": {"name": "a"}}])
    save(tmp_path / "b", form, [{"buyer": {"name": "b", "land": None}, "note": None}])
    assert read(SOURCES[form](tmp_path, emits=Order)) == [
        (Buyer("a"), "USD", "none given", []),
        (Buyer("b", None), "USD", None, []),
    ]


def local_times(start, step_min, count, copies=1):
    first = dt.datetime.fromisoformat(f"2023-10-28T{start}Z")
    return [first + dt.timedelta(minutes=step_min * (n // copies)) for n in range(count * copies)]


def read_in_berlin(folder, form, times, max_rows=1000, **options):
    local = [time.astimezone(ZoneInfo("Europe/Berlin")).replace(tzinfo=None) for time in times]
    given = local if form == "parquet" else list(map(str, local))
    return values(folder, form, dt.datetime, given, max_rows, time_zone="Europe/Berlin", **options)


HALF_HOURLY = local_times("23:00", 30, 8)
SECOND = dt.timedelta(seconds=1)


@every_format
@pytest.mark.parametrize("max_rows", [1, 1000])
@pytest.mark.parametrize(
    "times",
    [
        HALF_HOURLY,
        HALF_HOURLY[::-1],
        HALF_HOURLY * 2,
        local_times("23:00", 60, 4),
        local_times("23:00", 60, 4, copies=2)[::-1],
        [HALF_HOURLY[4] + n * SECOND for n in (-4000, -1800, -1801, -2, 1, -1, 900, 4000)],
    ],
    ids=["half-hourly", "backwards", "meter by meter", "hourly", "two meters", "a log"],
)
def test_the_order_of_a_file_settles_the_repeated_hour(tmp_path, form, times, max_rows):
    assert read_in_berlin(tmp_path, form, times, max_rows) == times


@every_format
def test_a_repeated_hour_that_the_order_leaves_unclear_needs_the_option(tmp_path, form):
    times = [HALF_HOURLY[index] for index in (0, 5, 7)]
    with pytest.raises(rs.InputError, match=r"02:30:00', which the clocks showed twice.* repeated"):
        read_in_berlin(tmp_path, form, times)
    assert read_in_berlin(tmp_path, form, times, repeated_hour="second") == times
    with patch("time.time", return_value=HALF_HOURLY[3].timestamp()):
        assert read_in_berlin(tmp_path, form, HALF_HOURLY[:4]) == HALF_HOURLY[:4]


def read_parquet(folder, column, kind, **written):
    pq.write_table(pa.table({"v": column}), folder / "a.parquet", store_schema=False, **written)
    return [row.v for row in read(rs.ParquetFiles(folder, emits={"v": kind}))]


def test_int96_times_are_instants_of_any_year(tmp_path):
    as_spark = partial(read_parquet, tmp_path, use_deprecated_int96_timestamps=True)
    times = [NOON, NOON.replace(9999, 12, 31), NOON.replace(1), None]
    assert as_spark(times, dt.datetime | None) == times
    assert as_spark([{"at": times[1]}], {"at": dt.datetime}) == [{"at": times[1]}]
    assert as_spark(times[:1], rs.NaiveDatetime) == [NOON.replace(tzinfo=None)]
    with pytest.raises(rs.InputError, match="outside the years 1678 to 2261"):
        as_spark(times, pa.timestamp("ns"))
    [fine] = as_spark(pa.array([1711368000000000123], pa.timestamp("ns")), pa.timestamp("ns"))
    assert fine.nanosecond == 123


def test_nanoseconds_are_cut_to_the_unit_of_the_field(tmp_path):
    column = pa.array([1711368000000001999, -1], pa.timestamp("ns", "UTC"))
    expected = [NOON.replace(microsecond=1), dt.datetime(1969, 12, 31, 23, 59, 59, 999999, dt.UTC)]
    assert read_parquet(tmp_path, column, dt.datetime) == expected
    spans = pa.array([1999], pa.time64("ns"))
    assert read_parquet(tmp_path, spans, dt.time) == [dt.time(microsecond=1)]
    with patch.object(codecs, "_HAS_PANDAS", False):
        assert read_parquet(tmp_path, column[:1], column.type) == expected[:1]


def test_a_bad_record_after_a_repeated_hour_is_named_by_its_line(tmp_path):
    times = ["2023-10-29 01:00", "2023-10-29 01:30", "2023-10-29 02:30", "soon"]
    with pytest.raises(rs.InputError, match="line 4: field 'v'"):
        values(tmp_path, "jsonl", dt.datetime, times, 2, time_zone="Europe/Berlin")
