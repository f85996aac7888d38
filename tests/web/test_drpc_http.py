"""DRPC over HTTP and `raystorm call`, with a simulated topology behind a real server."""

import dataclasses
import datetime as dt
import http.client
import json
import math
from decimal import Decimal
from urllib.parse import quote

import pytest
from click.testing import CliRunner

import raystorm as rs
from raystorm import trident, web
from raystorm.cli.main import main
from raystorm.testing import Simulation

JSON = {"Content-Type": "application/json"}


@dataclasses.dataclass
class Point:
    x: float
    tags: list[str]


def topology():
    app = trident.Topology("served")
    app.drpc("echo")
    app.drpc("text", sentence=str)
    app.drpc("none").filter(lambda row: False)
    app.drpc("invert", n=int).map(lambda row: 1 / row.n, emits={"inverse": float})
    app.drpc("order", item=str, price=Decimal, on=dt.date | None)
    app.drpc("point", point=Point)
    odd = {"at": dt.datetime, "raw": bytes, "nan": float, "wait": dt.timedelta, "any": object}
    at, wait = dt.datetime(2024, 5, 1, tzinfo=dt.UTC), dt.timedelta(seconds=1.5)
    app.drpc("odd").map(lambda row: (at, b"\xff", math.nan, wait, {1: (-math.inf,)}), emits=odd)
    return app


class Simulated:
    def __init__(self, simulation):
        self.simulation, self.functions = simulation, topology().build().functions
        self.error = None

    async def call_async(self, function, /, *arguments, timeout_s):
        if self.error:
            raise self.error
        return self.simulation.call(function, *arguments)


@pytest.fixture(scope="module")
def callee():
    with Simulation(topology(), raise_errors=False) as simulation:
        yield Simulated(simulation)


@pytest.fixture(scope="module")
def server(callee):
    with web.serve_drpc(callee, 0) as started:
        yield started


def ask(server, path, body=None, headers=None, route="drpc"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("GET" if body is None else "POST", f"/{route}/{path}", body, headers or {})
    response = connection.getresponse()
    answer = json.loads(response.read(), parse_constant=pytest.fail)
    connection.close()
    return response.status, answer


@pytest.mark.parametrize(
    "text", ["", "a+b c", "http://x.example/a//b?c=%2F#d", "é\n<b>", '{"a": 1}']
)
def test_text_arrives_as_it_was_sent(server, text):
    for function in ("echo", "text"):
        assert ask(server, f"{function}/{quote(text)}") == (200, [[text]])
        assert ask(server, f"{function}/{quote(text, safe='')}") == (200, [[text]])
        assert ask(server, function, text.encode()) == (200, [[text]])
    assert ask(server, "echo", text.encode(), JSON) == (200, [[text]])


@pytest.mark.parametrize(
    ("path", "body", "rows"),
    [
        ("echo", None, [[""]]),
        ("none/x", None, []),
        ("invert/4", None, [[0.25]]),
        ("invert", '{"n": 4}', [[0.25]]),
        ("text", '{"sentence": "hi"}', [["hi"]]),
        ("point", '{"point": {"x": 1,\n"tags": ["a"]}}', [[{"x": 1.0, "tags": ["a"]}]]),
        ("odd", None, [["2024-05-01T00:00:00+00:00", "/w==", "NaN", 1.5, {"1": ["-Infinity"]}]]),
    ],
)
def test_typed_arguments_and_results(server, path, body, rows):
    assert ask(server, path, body, JSON) == (200, rows)


def test_several_arguments_are_a_json_object(server):
    order = '{"item": "007", "price": 0.1, "on": "2024-05-01"}'
    _, [[item, price, on]] = ask(server, f"order/{quote(order)}")
    assert (item, Decimal(price), on) == ("007", Decimal("0.1"), "2024-05-01")


def test_a_call_by_name_is_answered_by_name(server):
    _, [order] = ask(server, "order?price=0.1&item=a+%26+b&token=unasked", route="call")
    assert order | {"price": Decimal(order["price"])} == {
        "item": "a & b",
        "price": Decimal("0.1"),
        "on": None,
    }
    assert ask(server, "invert", '{"n": 4}', route="call") == (200, [{"inverse": 0.25}])
    assert ask(server, "invert?n=2", "", route="call") == (200, [{"inverse": 0.5}])


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("invert", None, "'n' is missing"),
        ("invert?n=1&n=2", None, "'n' twice"),
        ("invert?n=four", None, "'n' is declared int"),
        ("order?item=a&prise=1", None, "Did you mean 'price'"),
        ("invert?n=1", '{"n": 2}', "not in both"),
    ],
)
def test_a_bad_call_by_name_says_why(server, path, body, cause):
    status, answer = ask(server, path, body, route="call")
    assert status == 400
    assert cause in answer["errorMessage"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("ecko/x", None, 404, "Did you mean 'echo'"),
        ("invert/0", None, 400, "ZeroDivisionError"),
        ("invert/four", None, 400, "'n' is declared int"),
        ("invert/1.5", None, 400, "'n' is declared int"),
        ("invert", None, 400, "'n' is missing"),
        ("invert", "[4]", 400, "as a JSON object"),
        ("invert", "{", 400, "not JSON"),
        ("order", '{"item": "a", "price": 1, "onn": null}', 400, "Did you mean 'on'"),
        ("text", '{"sentence": 7}', 400, "sentence"),
        ("text/http://x.example/?page=2", None, 400, "%3F"),
        ("echo", b"\xff", 400, "not UTF-8"),
        pytest.param("echo", b"x" * (2**20 + 1), 413, "1,048,576 bytes", id="large"),
    ],
)
def test_a_bad_call_fails_alone(server, path, body, status, cause):
    got, answer = ask(server, path, body, JSON)
    assert (got, answer["error"]) == (status, "FAILED_REQUEST")
    assert cause in answer["errorMessage"]
    assert ask(server, "echo/next") == (200, [["next"]])


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (rs.CallTimeoutError("late"), 504, "SERVER_TIMEOUT"),
        (rs.CallBusyError("busy"), 503, "SERVER_BUSY"),
        (rs.CallStoppedError(), 503, "SERVER_SHUTDOWN"),
    ],
)
def test_storms_error_codes(server, callee, monkeypatch, error, status, code):
    monkeypatch.setattr(callee, "error", error)
    assert ask(server, "echo") == (status, {"error": code, "errorMessage": str(error)})


def call(*arguments):
    return CliRunner().invoke(main, ["call", *map(str, arguments)])


def test_the_command_takes_one_text_for_each_argument(server):
    assert call("echo", "--port", server.port).stdout == '[[""]]\n'
    assert call("invert", "--url", f"{server.url}/", "--", "-2").stdout == "[[-0.5]]\n"
    [[item, price, on]] = json.loads(call("order", "{7", "2.5", "--port", server.port).stdout)
    assert (item, Decimal(price), on) == ("{7", Decimal("2.5"), None)
    assert "2024-05-01" in call("order", "a", "1", "2024-05-01", "--port", server.port).stdout
    failed = call("echo", "a", "b", "--port", server.port)
    assert (failed.exit_code, failed.stdout) == (1, "")
    assert "got 2 arguments" in failed.stderr


def test_the_command_shows_the_token_to_the_server_and_to_nobody_else(callee):
    with web.serve_drpc(callee, 0, token="sesame") as server:
        assert "--token" in call("echo", "--port", server.port).stderr
        assert call("echo", "a", "--port", server.port, "--token=sesame").stdout == '[["a"]]\n'
        assert call("echo", "a", "--url", server.link()).stdout == '[["a"]]\n'
        assert "not as DRPC does" in call("echo", "--url", server.link("/elsewhere")).stderr
    [line] = call("echo", "--url", server.link()).stderr.splitlines()
    assert "cannot call 'echo'" in line
    assert "sesame" not in line
