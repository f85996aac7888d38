import gzip
import hashlib
import shutil
from contextlib import closing

import pyarrow as pa
import pytest
from raystorm_apps.analytics import access_log, log_format
from raystorm_apps.analytics.access_log import AccessLog, line_counts
from raystorm_apps.analytics.store import Store

import raystorm as rs


def line(path="/", status=200, *, ip="89.162.139.2", method="GET", referrer="-", agent="Firefox"):
    request = f'"{method} {path} HTTP/1.1" {status} 612 "{referrer}" "{agent}"'
    return f"{ip} - - [15/Nov/2023:00:13:20 +0200] {request}\n"


def parse(*lines, now=2e9, sites=()):
    text = "".join(lines).encode(errors="replace").decode()
    return log_format.parse(
        pa.array(text.splitlines(), pa.string()), now=now, secret=b"secret", sites=sites
    )


def test_a_line_becomes_a_view():
    [view] = parse(line("/a?key=1", referrer="https://me:pw@news.test/x?q=1")).views.to_pylist()
    assert "89.162" not in view.pop("sessionId")
    assert view == {
        "page": "/a",
        "referral": "https://news.test/x",
        "ip": "89.162.139.2",
        "received": 1_700_000_000,
    }
    assert parse(line(), now=5.0).views["received"].to_pylist() == [5]


@pytest.mark.parametrize(
    "text",
    [
        line().replace("\n", "\r\n"),
        line() + "\n\n",
        line().replace("\n", ' "10.0.0.1" 0.003\n'),
        "www.site.test:443 " + line(referrer="https://site.test/"),
        line().replace("- -", "- Ann Lee").replace("612", "-"),
        line(status=304),
        line("http://site.test/"),
    ],
)
def test_other_forms_of_the_same_line(text):
    assert parse(text) == parse(line())


def test_assets_and_errors_are_skipped_and_junk_is_counted():
    skipped = [line("/a.CSS?v=2"), line(status=404), line(status=301), line(method="POST")]
    skipped.append(line().replace("GET / HTTP/1.1", r"\x16\x03"))
    unreadable = ["junk \udcff\n", line().replace("Nov", "Foo"), line().partition(' "-"')[0] + "\n"]
    parsed = parse(*skipped, line("/a.html", agent=r"say \"hi\" " + "\udcff"), *unreadable)
    assert parsed.views["page"].to_pylist() == ["/a.html"]
    assert (parsed.skipped, parsed.unreadable) == (5, 3)
    assert parse("junk\n")[1:] == (0, 1)


def test_a_visitor_is_an_address_and_a_browser():
    ids = parse(line(), line("/b"), line(ip="::1"), line(agent="Safari")).views["sessionId"]
    assert ids.dictionary_encode().indices.to_pylist() == [0, 0, 1, 2]


def test_the_own_site_is_no_referrer():
    lines = line(referrer="https://www.Site.test:8443/a"), line(referrer="https://other.test/")
    referrals = parse(*lines, sites=["site.test"]).views["referral"]
    assert referrals.to_pylist() == [None, "https://other.test/"]


@pytest.fixture
def store(tmp_path):
    return Store(rs.Space(tmp_path / "space"))


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "access.log").write_text(line("/1"))
    return path


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def pages(store):
    return sorted(row.page for row in store.views.rows())


def test_half_a_line_waits_for_the_rest(store, path):
    with closing(AccessLog(store, path)) as log:
        append(path, line("/2")[:30])
        log.poll()
        append(path, line("/2")[30:] + "junk\n")
        log.poll()
    assert pages(store) == ["/1", "/2"]
    assert line_counts(store.space) == [
        {"path": str(path), "views": 2, "skipped": 0, "unreadable": 1}
    ]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("rotate", [shutil.move, shutil.copy])
def test_each_line_is_read_once_through_rotation(store, path, rotate, restarts, eventually):
    log = AccessLog(store, path)
    log.poll()
    append(path, line("/2"))
    rotate(path, rotated := path.with_name("access.log.1"))
    path.write_text(line("/3") + line("/4"))
    for step in range(3):
        if restarts:
            log.close()
            log = AccessLog(store, path)
        log.poll()
        if step == 0:
            append(rotated, line("/5"))
    eventually(lambda: log.poll() or len(pages(store)) >= 5)
    log.close()
    assert pages(store) == ["/1", "/2", "/3", "/4", "/5"]
    assert len({row.sessionId for row in store.views.rows()}) == 1


@pytest.mark.parametrize("compresses", [False, True])
def test_views_in_a_log_that_was_empty_at_the_stop_are_counted(store, path, compresses):
    path.write_text("")
    AccessLog(store, path).close()
    append(path, "".join(line(f"/{number}") for number in range(4)))
    rotated = path.rename(f"{path}.1")
    if compresses:
        path.with_suffix(".log.1.gz").write_bytes(gzip.compress(rotated.read_bytes()))
        rotated.unlink()
    path.touch()
    with closing(AccessLog(store, path)) as log:
        log.poll()
    assert pages(store) == ["/0", "/1", "/2", "/3"]


def test_a_place_that_the_first_release_stored_is_gone_on_from(store, path):
    place = {"head": hashlib.sha256(path.read_bytes()).digest(), "offset": path.stat().st_size}
    counts = {"views": 1, "skipped": 0, "unreadable": 0}
    row = {"path": str(path), "secret": b"s", "places": [place], **counts}
    store.space.table("analytics_logs", access_log._PROGRESS, key="path").put(row)
    append(path, line("/2"))
    path.rename(f"{path}.1")
    path.write_text(line("/3"))
    for _ in range(2):
        with closing(AccessLog(store, path)) as log:
            log.poll()
    assert pages(store) == ["/2", "/3"]


def test_a_long_log_is_read_from_near_its_end(store, path):
    append(path, line("/old.png", agent="x" * 1000) * 6000 + line("/2"))
    with closing(AccessLog(store, path)) as log:
        while log.poll():
            pass
        with pytest.raises(rs.SpaceError, match="in use"):
            AccessLog(store, path)
    assert pages(store) == ["/2"]
    assert line_counts(store.space)[0]["unreadable"] == 0
