import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import polars as pl
import pytest
import railsim as rs
from railsim.explore.sweep_keys import key_of


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as executor:
        yield executor


@contextmanager
def started(*command):
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stderr=subprocess.DEVNULL, start_new_session=True
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_local_workers_run_a_closure_and_survive_errors_and_crashes():
    offset = pl.Series([100]).sum()

    def point(a, b):
        if (a, b) == (2, 1):
            os._exit(1)
        return {"value": offset + a / b, "pid": os.getpid()}

    table = rs.sweep(point, {"a": [1, 2, 3], "b": [1, 0]})
    assert table.columns == ["a", "b", "value", "pid", "error"]
    assert table.select("a", "b").rows() == [(a, b) for a in (1, 2, 3) for b in (1, 0)]
    assert table["value"].to_list() == [101, None, None, None, 103, None]
    assert table["error"][0] is None and os.getpid() not in table["pid"]
    assert table["error"][1] == "ZeroDivisionError: division by zero"
    assert "Worker" in table["error"][2]


def test_results_of_different_shapes_share_one_table(threads, tmp_path, capsys):
    results = [{"x": 1}, {"x": np.float32(2.5), "y": [1, 2]}, {}, 7, {"z": 1}, {"z": [print]}]
    for _ in range(2):
        table = rs.sweep(lambda i: results[i], {"i": range(6)}, executor=threads, cache=tmp_path)
        assert table["x"].to_list() == [1.0, 2.5, None, None, None, None]
        assert table["y"][1].to_list() == [1, 2]
        assert table["z"].to_list()[4:] == ["1", "['print']"]
        assert table["error"].is_not_null().to_list() == [i == 3 for i in range(6)]
    assert "6/6" in capsys.readouterr().err


def test_a_cache_reruns_only_new_failed_and_damaged_points(threads, tmp_path):
    calls = []

    def inverse(x):
        calls.append(x)
        return {"y": 1 / x}

    def run(values):
        calls.clear()
        return rs.sweep(inverse, {"x": values}, executor=threads, cache=tmp_path)["y"].to_list()

    run([1])
    next(tmp_path.iterdir()).write_bytes(b"PAR1")
    run([0, 2])
    assert run([4, 2, 1, 0]) == [0.25, 0.5, 1, None]
    assert sorted(calls) == [0, 1, 4]


def test_two_functions_do_not_share_their_points(threads, tmp_path):
    cases = [(lambda x: {"y": x + 1}, 4.5), (lambda x: {"y": x + 2}, 5.5)]
    cases += [(lambda x: {"y": math.floor(x)}, 3), (lambda x: {"y": math.ceil(x)}, 4)]
    for fn, expected in cases:
        assert rs.sweep(fn, {"x": [3.5]}, executor=threads, cache=tmp_path)["y"][0] == expected


@pytest.fixture
def cached(threads, tmp_path):
    """What a function gives for x = 10, through one cache."""
    return lambda fn: rs.sweep(fn, {"x": [10]}, executor=threads, cache=tmp_path)["y"][0]


def defined(source, **scope):
    """The function `f`, as a notebook's cell would define it."""
    exec(source, scope := {"__name__": "__main__"} | scope)
    return scope["f"]


def test_closures_of_one_factory_keep_their_own_results(cached):
    def pricing(build):
        return lambda x: {"y": rs.cost(build("dgx-h100", gpus=64 * x, radix=128)).dollars}

    functions = [pricing(rs.rail_only), pricing(rs.rail_optimized)]
    assert functions[0](10) != functions[1](10)
    assert [cached(fn) for fn in functions] == [fn(10)["y"] for fn in functions]


def test_methods_of_two_objects_keep_their_own_results(cached):
    class Study:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, x):
            return {"y": self.factor * x}

    functions = [Study(2).__call__, Study(3).__call__, Study(4), Study(5)]
    functions += [partial(Study.__call__, Study(factor)) for factor in (6, 7)]
    assert [cached(fn) for fn in functions] == [20, 30, 40, 50, 60, 70]


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return {'y': EDITED * x}",
        "def f(x, k=EDITED): return {'y': k * x}",
        "K = {'k': EDITED}\ndef f(x): return {'y': K['k'] * x}",
        "def g(x): return EDITED + g(x - 1) if x else 0\ndef f(x): return {'y': g(x)}",
        "import functools\n@functools.cache\ndef f(x): return {'y': EDITED * x}",
        "class C:\n  def g(self): return EDITED\ndef f(x): return {'y': C().g() * x}",
        "study.K = EDITED\ndef f(x): return {'y': study.K * x}",
    ],
)
def test_an_edit_to_a_function_or_to_what_it_reads_is_seen(cached, source):
    for factor in (2, 3):
        fn = defined(source.replace("EDITED", str(factor)), study=ModuleType("study"))
        assert cached(fn) == 10 * factor


def test_a_new_comment_keeps_the_points(cached):
    calls = []
    for comment in ("", "# A note.\n"):
        cached(defined(comment + "def f(x): calls.append(x); return {'y': x}", calls=calls))
    assert calls == [10]


def test_a_function_that_cannot_be_told_from_others_is_not_cached(cached, tmp_path):
    held = threading.local()
    with pytest.warns(UserWarning, match="not cached"):
        assert cached(lambda x: {"y": getattr(held, "y", x)}) == 10
    assert not list(tmp_path.iterdir())


def test_another_version_computes_its_points_again_and_leaves_the_old_files(
    cached, tmp_path, monkeypatch
):
    calls = []
    fn = defined("def f(x): calls.append(x); return {'y': x}", calls=calls)
    with monkeypatch.context() as earlier:
        earlier.setattr("railsim.explore.sweep_cache.VERSION", "0.0.1")
        cached(fn)
    [old] = tmp_path.iterdir()
    assert (cached(fn), cached(fn), calls) == (10, 10, [10, 10])
    assert pl.read_parquet(old)["y"].to_list() == [10]


def test_functions_from_one_factory_are_different_points(threads, tmp_path):
    def times(factor):
        return lambda x: factor * x

    grid = {"f": [times(2), times(3), *(lambda x, n=n: n for n in (7, 8))]}
    for _ in range(2):
        table = rs.sweep(lambda f: {"y": f(1)}, grid, executor=threads, cache=tmp_path)
        assert table["y"].to_list() == [2, 3, 7, 8]


def test_clusters_of_one_name_are_different_points(threads, tmp_path):
    calls = []

    def bandwidth(cluster):
        calls.append(cluster)
        return {"least": cluster.links["bandwidth"].min()}

    for _ in range(2):
        cluster = rs.rail_only("dgx-h100", gpus=512)
        grid = {"cluster": [cluster.degrade(nics={3: share}) for share in (0.5, 0.1)]}
        table = rs.sweep(bandwidth, grid, executor=threads, cache=tmp_path)
        assert table["least"].to_list() == pytest.approx([25e9, 5e9]) and len(calls) == 2


def test_the_standard_process_pool_takes_lambdas():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        table = rs.sweep(lambda f: {"y": f(3)}, {"f": [lambda x: -x]}, executor=pool)
    assert table.select("y", "error").rows() == [(-3, None)]


def test_a_result_whose_name_is_taken_is_kept(threads, tmp_path):
    def point(a, b):
        return {"a": a, "b": 2 * b, "error": 0.5}

    for _ in range(2):
        table = rs.sweep(point, {"a": [1], "b": [3]}, executor=threads, cache=tmp_path)
        assert table.to_dicts() == [
            {"a": 1, "b": 3, "b_result": 6, "error_result": 0.5, "error": None}
        ]


def test_a_cache_of_a_later_version_is_refused(threads, tmp_path):
    rs.sweep(dict, {"x": [1]}, executor=threads, cache=tmp_path)
    path = next(tmp_path.iterdir())
    pl.DataFrame({"x": [1]}).write_parquet(path, metadata={"railsim_sweep_version": "2"})
    with pytest.raises(rs.InputError, match="version 2"):
        rs.sweep(dict, {"x": [1]}, executor=threads, cache=tmp_path)


def test_a_killed_sweep_resumes_without_losing_or_repeating_points(tmp_path):
    script = tmp_path / "study.py"
    script.write_text(
        "import pathlib, time, railsim as rs\n"
        "here = pathlib.Path(__file__).parent\n"
        "def square(x):\n"
        "    while x >= 4 and not (here / 'go').exists(): time.sleep(0.02)\n"
        "    with (here / 'calls').open('a') as calls: print(x, file=calls)\n"
        "    return {'y': x * x}\n"
        "rs.sweep(square, {'x': range(8)}, cache=here / 'cache').write_csv(here / 'out.csv')\n"
    )
    with started(script):
        wait_until(lambda: len(list(tmp_path.glob("cache/*.parquet"))) == 4)
    (tmp_path / "go").touch()
    subprocess.run([sys.executable, script], check=True, timeout=90)
    assert sorted((tmp_path / "calls").read_text().split()) == list("01234567")
    assert pl.read_csv(tmp_path / "out.csv")["y"].to_list() == [x * x for x in range(8)]


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for the worker in /proc")
def test_workers_end_with_a_sweep_that_is_terminated(tmp_path):
    def is_running(pid):
        with suppress(OSError):
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
        return False

    script = tmp_path / "study.py"
    script.write_text(
        "import os, pathlib, time, railsim as rs\n"
        "here = pathlib.Path(__file__).parent\n"
        "def slow(x):\n"
        "    (here / f'{os.getpid()}.pid').touch()\n"
        "    time.sleep(600)\n"
        "rs.sweep(slow, {'x': [1]})\n"
    )
    with started(script) as process:
        wait_until(lambda: any(tmp_path.glob("*.pid")))
        worker = next(tmp_path.glob("*.pid")).stem
        assert is_running(worker)
        process.terminate()
        wait_until(lambda: not is_running(worker))


def test_a_dask_cluster_finishes_though_a_worker_is_killed_midway(tmp_path):
    distributed = pytest.importorskip("distributed")
    address_file, victim = tmp_path / "scheduler.json", tmp_path / "victim"
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common = [*loopback, "--scheduler-file", address_file]

    def square(x):
        if x == 10 and not victim.exists():
            victim.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)
        return {"y": x * x, "pid": os.getpid()}

    with ExitStack() as stack:
        stack.enter_context(started("-m", "dask", "scheduler", "--port", 0, *common))
        worker = ["-m", "dask", "worker", "--no-nanny", "--nthreads", 1, *common]
        workers = [
            stack.enter_context(started(*worker, "--local-directory", tmp_path)) for _ in range(2)
        ]
        wait_until(lambda: address_file.exists() and address_file.read_text().endswith("}"))
        address = json.loads(address_file.read_text())["address"]
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=90)
        table = rs.sweep(square, {"x": range(24)}, executor=client, cache=tmp_path / "cache")
        survivors = [process.pid for process in workers if process.poll() is None]
    assert table["y"].to_list() == [x * x for x in range(24)]
    assert survivors == [table["pid"][10]] != [int(victim.read_text())]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 3}, "fn=3"),
        ({"grid": [1]}, "grid="),
        ({"grid": {"x": "abc"}}, "x='abc'"),
        ({"grid": {"x": []}}, "no values"),
        ({"grid": {"error": [1]}}, "'error'"),
        ({"grid": {"x": range(10**12)}}, "limit"),
        ({"executor": 4}, "executor=4"),
        ({"executor": ThreadPoolExecutor}, "executor="),
        ({"cache": __file__}, "cache="),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.sweep(**{"fn": dict, "grid": {"x": [1]}} | options)


def test_any_option_of_a_cluster_gives_it_another_key():
    options = [{}, {"pxn": False}, {"sharp": True}, {"relay": "job"}, {"rails": 4}]
    keys = [key_of(rs.rail_optimized("dgx-h100", gpus=16, **one)) for one in options]
    used = rs.rail_optimized("dgx-h100", gpus=16)
    rs.collective(used, "all_reduce", 8)
    assert len(set(keys)) == len(options) and key_of(used) == keys[0]
