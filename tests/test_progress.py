import _thread
import io
import sys
import threading
import time

import pytest
import railsim as rs
from railsim._base import progress, threads
from railsim._base.progress import Progress, with_progress
from railsim._base.threads import on_all_cores


@pytest.fixture
def terminal(monkeypatch):
    """Makes standard error a terminal on which a bar opens at once, and gives it."""

    def opened(is_terminal=True, quiet_seconds=0):
        stream = io.StringIO()
        stream.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
        monkeypatch.setattr(progress, "_SECONDS_A_FRAME", 0.001)
        return stream

    return opened


def comes_to_show(stream, text, seconds=20):
    end = time.monotonic() + seconds
    while text not in stream.getvalue() and time.monotonic() < end:
        time.sleep(0.001)
    return text in stream.getvalue()


def shows_a_quarter(stream, seconds=20):
    with Progress("Simulating", 200, "flows") as work:
        work.count(50)
        return comes_to_show(stream, "25%", seconds)


def test_a_long_run_shows_a_bar_in_a_terminal(terminal):
    assert shows_a_quarter(terminal())


def test_a_long_run_shows_a_bar_in_a_notebook(terminal, monkeypatch):
    pytest.importorskip("ipykernel.zmqshell")
    monkeypatch.setattr("IPython.get_ipython", object)
    assert shows_a_quarter(terminal(is_terminal=False))


def test_a_log_file_gets_no_bar(terminal):
    assert not shows_a_quarter(terminal(is_terminal=False), seconds=0.2)


def test_a_short_run_shows_no_bar(terminal):
    assert not shows_a_quarter(terminal(quiet_seconds=3600), seconds=0.2)


def test_a_call_has_one_bar_with_the_count_of_the_work_inside_it(terminal):
    stream = terminal()
    with Progress("Outer"):
        for _ in with_progress(range(1), "trials"):
            with Progress("Inner", 200, "flows") as inner:
                inner.count(50)
                assert comes_to_show(stream, "0 of 1 trials")
    assert "Outer" in stream.getvalue()
    assert "flows" not in stream.getvalue()


def test_tenants_counts_its_jobs(terminal):
    stream, jobs = terminal(), rs.job_mix(gpus=256, days=0.2)
    rs.tenants(rs.rail_only("dgx-h100", gpus=256), jobs)
    assert f"/{jobs.height} " in stream.getvalue()


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "count_threads", lambda: 2)


def test_threads_give_results_in_order_and_the_first_items_error(two_threads):
    assert on_all_cores(str, range(20), "items") == [*map(str, range(20))]
    with pytest.raises(ValueError, match="'a'"):
        on_all_cores(int, ["1", "a", "b"], "items")


def test_ctrl_c_ends_the_helper_threads_too(two_threads):
    cluster, ended = rs.rail_only("dgx-h100", gpus=16), threading.Semaphore(0)

    def endless(presses):
        try:
            if presses:
                _thread.interrupt_main()
            while True:
                rs.collective(cluster, "all_reduce", "1MB")
        finally:
            ended.release()

    with pytest.raises(KeyboardInterrupt):
        on_all_cores(endless, [False, True], "items")
    assert ended.acquire(timeout=20)
    assert ended.acquire(timeout=20)
