import gzip
import io
import json
import os
import random
from urllib.request import urlopen

import pyarrow as pa
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from raystorm_apps import serving
from raystorm_apps.reach import demo, topology
from raystorm_apps.reach.reading import read_ids

import raystorm as rs
from raystorm.cli.main import main
from raystorm.testing import Simulation

COLUMNS = ("user", "follower")


def model(tweets, follows, url):
    tweeters = {tweeter for tweeted, tweeter in tweets if tweeted == url}
    return len({follower for user, follower in follows if user in tweeters})


def as_table(pairs, *names):
    rows = [dict(zip(names, pair, strict=True)) for pair in pairs]
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    return pa.Table.from_batches(pa.Table.from_pylist(rows, schema).to_batches(50), schema)


def test_concurrent_calls_agree_with_sets_and_see_each_new_graph():
    rng, urls = random.Random(0), [f"u{number}" for number in range(12)]
    users = [f"{number:0{width}}" for number in range(40) for width in (1, 3)]
    with Simulation(topology.build()) as simulation:
        for size in (300, 0, 40):
            tweets = [(rng.choice(urls[2:]), rng.choice(users)) for _ in range(size // 4)]
            follows = [(rng.choice(users), rng.choice(users)) for _ in range(size)]
            topology.store_tweets(simulation.space, as_table(tweets, "url", "tweeter"))
            topology.store_followers(simulation.space, as_table(follows, *COLUMNS))
            answers = simulation.call_together("reach", urls)
            assert answers == [[(model(tweets, follows, url),)] for url in urls]


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file)
    return file.getvalue()


def read(tmp_path, content):
    (tmp_path / "ids").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(row.values()) for row in read_ids(str(tmp_path / "ids"), COLUMNS).to_pylist()]


@pytest.mark.parametrize(
    "content",
    [
        "user,follower\n7,007\n8,NA",
        "\ufeff\r\nFollower; USER \r\n\r\n007;7\r\n  \r\n;\r\nNA; 8\r\n",
        'Who follows, 2024\n\n"user"\tnote\tfollower\t\n7\t"a\nb"\t007\t\n8\t\t"NA"\t\n',
        "user|follower\r7|007\r8|NA\r",
        '{"user": 7, "follower": "007"}\n{"user": 8, "follower": "NA", "x": []}',
        '\ufeff\n{"User": 7, "follower": "007"}\n\n{"follower": "NA", "user": "8"}\n',
        parquet(Follower=pa.array(["007", "NA"]).dictionary_encode(), user=[7, 8]),
        gzip.compress("user,follower\n7,007\n8,NA".encode("utf-16")),
        '{"user": 7, "follower": "007"}\r\n{"user": 8, "follower": "NA"}'.encode("utf-16"),
    ],
    ids=range(9),
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [("7", "007"), ("8", "NA")]


def test_a_pipe_is_read_in_the_named_encoding():
    outlet, inlet = os.pipe()
    with open(outlet), open(inlet, "w", encoding="cp1252") as pipe:
        pipe.write("user,follower\nZoë,7")
        pipe.close()
        ids = read_ids(f"/dev/fd/{outlet}", COLUMNS, "cp1252")
    assert ids.to_pylist() == [{"user": "Zoë", "follower": "7"}]


def test_ids_are_not_read_as_numbers_or_times(tmp_path):
    line = '{"user": 123456789012345678901234567890, "follower": "2024-05-01"}'
    assert read(tmp_path, line) == [("123456789012345678901234567890", "2024-05-01")]
    assert read(tmp_path, "user,follower") == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("user;fan\na;b", "no column 'follower'; its header has 'user', 'fan'"),
        ("USER,User,follower\n", "1 and 2 are both called 'user'"),
        ("user,follower\na,b\nc,", "row 2 has no follower"),
        ("user,follower\na,b,c", "line 2: it has 3 cells"),
        ('user,follower\na,"b\nc,d\n', "line 2: a quoted cell is not closed"),
        ('user,follower\na, "b"', "row 1 has .* a space before its quote"),
        (b"user,follower\na,\xe9", "utf-8"),
        ('{"user": "a", "follower": "b"}\n{"user": "a"}', "line 2: there is no column 'follower'"),
        ('{"user": "a", "follower": 1.5}', "line 1: the follower must be text"),
        ('{"user": "a", "follower": "b"}\nnull', "line 2: each line must be"),
        ('[\n{"user": "a", "follower": "b"}]', "line 1 is not one JSON object"),
        pytest.param(parquet(user=[1.0], follower=["a"]), "'user' holds floats", id="floats"),
        pytest.param(parquet(user=["a"], follower=["b"])[:-9], "Parquet", id="truncated"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(rs.InputError, match=f"ids': .*{cause}"):
        read(tmp_path, content)


def reach(*arguments):
    return CliRunner().invoke(main, ["reach", *map(str, arguments)])


def test_a_space_keeps_the_graph_and_it_can_be_served(tmp_path, monkeypatch):
    tweets, followers, space = (tmp_path / name for name in ("tweets", "followers", "space"))
    tweets.write_text("url,tweeter\nhttp://a.example/?b,7\nhttp://a.example/?b,ann\n")
    followers.write_text("user,follower\n7,7\n7,007\nann,7\n007,cy\n")
    assert "give --followers" in reach("x", "--tweets", tweets, "--space", space).stderr
    assert not space.exists()
    assert reach("--tweets", tweets, "--followers", followers, "--space", space).exit_code == 0
    tweets.write_text("url,tweeter\n")
    assert (
        reach("--tweets", tweets, "--followers", tmp_path / "no", "--space", space).exit_code == 1
    )

    def ask_once(server, running, route):
        start_serving(server, running, route)
        served.append(json.load(urlopen(f"{server.url}/drpc/reach/http://a.example/%3Fb")))
        raise KeyboardInterrupt

    served, start_serving = [], serving.start_serving
    monkeypatch.setattr(serving, "start_serving", ask_once)
    result = reach("http://a.example/?b", "unknown", "--space", space, "--json", "--serve", 0)
    assert json.loads(result.stdout) == {"http://a.example/?b": 2, "unknown": 0}
    assert (served, result.exit_code) == ([[[2]]], 130)


def test_the_demo_shows_its_own_urls():
    rows = [line.split() for line in reach("--demo").stdout.splitlines()[2:]]
    tweets, follows = (
        list(zip(*table.to_pydict().values(), strict=True)) for table in demo.graph()
    )
    assert rows == [[url, f"{model(tweets, follows, url):,}"] for url in demo.TWEETS]
