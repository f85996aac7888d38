import json
from collections import Counter

import psutil

import raystorm as rs
from raystorm import trident


def test_each_window_comes_once_though_its_task_is_killed(tmp_path):
    rows = [{"key": f"k{n % 7}", "time": n // 10 + n % 3} for n in range(3000)]
    lines = [f"{json.dumps(row)}\n" for row in rows]
    (path := tmp_path / "rows.json").write_text("".join(lines[:1500]))
    app = trident.Topology("windows", parallelism=2)
    source = rs.JsonLinesFiles(path, emits={"key": str, "time": int}, follow=True)
    events = app.stream(source, parallelism=1).event_time("time", lag_s=2)
    counts = events.group_by("key").window(trident.Sliding(20, 10)).aggregate(n=trident.Count())
    starts = Counter((r["key"], r["time"] // 10 * 10 - back) for r in rows for back in (0, 10))
    expected = [(key, start, start + 20, n) for (key, start), n in starts.items() if start < 280]
    with rs.run(app, collect=counts) as running:
        results = running.rows()
        found = [next(results)]
        psutil.Process(running.pids()["window", 1]).kill()
        with path.open("a") as file:
            file.writelines(lines[1500:])
        found += [next(results) for _ in expected[1:]]
    assert sorted(found) == sorted(expected)
