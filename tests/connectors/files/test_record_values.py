"""The same records give the same values, whatever their format."""

import csv
import datetime as dt
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_record_files import read

import raystorm as rs
from raystorm import trident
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
