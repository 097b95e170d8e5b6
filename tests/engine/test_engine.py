import _thread
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from engine_reference import Transfer, exact_sent_times, random_transfers, workload_of
from railsim._base.columns import Ragged
from railsim._base.errors import InputError
from railsim.engine import transfers as engine
from railsim.engine.transfers import Transfers, bytes_left, link_bytes_until, play_transfers

ON_LINK_0 = [(0, 1.0)]


def independent(capacity, size, links):
    count = len(size)
    return Transfers(
        capacity=capacity,
        size=size,
        latency=np.zeros(count),
        start=np.zeros(count),
        links=Ragged.from_matrix(links),
        coefficient=np.ones(links.size),
        after_sent=Ragged.empty(count),
        after_arrived=Ragged.empty(count),
    )


def skewed_exchange(gpus, seed=0):
    src, dst = np.divmod(np.arange(gpus * gpus), gpus)
    size = np.random.default_rng(seed).lognormal(0, 1, gpus * gpus)
    return independent(np.ones(2 * gpus), size, np.column_stack([src, gpus + dst]))


def test_latency_occupies_no_link():
    first = Transfer(10, ON_LINK_0, latency=100)
    queued, answer = Transfer(10, ON_LINK_0, after_sent=[0]), Transfer(0, after_arrived=[0])
    times = play_transfers(workload_of([10], [first, queued, answer]))
    assert times.began.tolist() == [0, 1, 101]
    assert times.arrived.tolist() == [101, 2, 101]


def test_a_coefficient_is_consumption_not_priority():
    heavy, repeated = Transfer(1, [(0, 7.0)]), Transfer(1, [(0, 1.0), (0, 2.0)])
    assert play_transfers(workload_of([1], [heavy, repeated])).sent.tolist() == [10, 10]


def test_a_transfer_may_wait_for_a_later_row():
    transfers = [Transfer(1, ON_LINK_0, after_sent=[1]), Transfer(2, ON_LINK_0)]
    assert play_transfers(workload_of([1], transfers)).sent.tolist() == [3, 2]


def test_no_transfers_take_no_time():
    assert play_transfers(workload_of([], [])).sent.size == 0


def test_a_tiny_coefficient_is_not_lost_beside_a_huge_one():
    capacity = [1e9, 1e9, 50]
    transfers = [
        Transfer(10, [(0, 1e9), (1, 1e9)]),
        Transfer(3, [(1, 1e-9), (2, 1.0)], start=1),
        Transfer(20, [(0, 1e-9), (2, 1.0)], start=5),
    ]
    exact = exact_sent_times(capacity, transfers)
    assert play_transfers(workload_of(capacity, transfers)).sent == pytest.approx(exact, rel=1e-12)


def test_a_wild_first_guess_at_a_rate_leaves_no_rounding_behind():
    drawn = random_transfers(1325039, links=5, count=10, decades=9, waits=0)
    assert play_transfers(workload_of(*drawn)).sent == pytest.approx(
        exact_sent_times(*drawn), rel=1e-12
    )


def test_a_byte_keeps_its_digits_beside_a_petabyte():
    transfers = [Transfer(1e15, ON_LINK_0), Transfer(1.1, [(0, 1.0), (1, 1.0)], start=0.5)]
    transfers += [Transfer(1e3, [(1, 1.0)], start=0.5), Transfer(1.3, ON_LINK_0, start=0.9)]
    exact = exact_sent_times([1e15, 1], transfers)
    assert play_transfers(workload_of([1e15, 1], transfers)).sent == pytest.approx(exact, rel=1e-12)


def test_equal_flows_end_together():
    workload = skewed_exchange(300)
    sent = play_transfers(replace(workload, size=np.full(300 * 300, 0.1))).sent
    assert np.unique(sent) == pytest.approx([30])


def test_a_large_incast_drains_in_order_of_size():
    count = 100_000
    size = np.sort(np.random.default_rng(0).random(count))
    links = np.column_stack([np.zeros(count, int), 1 + np.arange(count) // 2])
    workload = independent(np.ones(count), size, links)
    sent = play_transfers(replace(workload, coefficient=workload.coefficient / 3)).sent
    expected = np.cumsum(np.diff(size, prepend=0) * np.arange(count, 0, -1)) / 3
    np.testing.assert_allclose(sent, expected, rtol=1e-10)


def test_a_transfer_over_many_links_goes_at_the_slowest():
    capacity = np.linspace(3, 2, 200_000)
    assert play_transfers(
        independent(capacity, np.array([6.0]), np.arange(200_000)[None])
    ).sent == [3]


def test_a_run_can_be_looked_at_midway():
    transfers = [Transfer(10, ON_LINK_0), Transfer(30, [(0, 1.0), (1, 0.5)]), Transfer(5, start=9)]
    workload = workload_of([10, 100], transfers)
    assert bytes_left(workload, 3).tolist() == [0, 10, 5]
    assert link_bytes_until(workload, [3, 0, 99]).tolist() == [[30, 10], [0, 0], [40, 15]]


def test_a_tolerance_changes_single_flows_but_little_on_average():
    workload = replace(skewed_exchange(64), task=np.zeros(64 * 64, np.int64))
    errors = np.abs(
        play_transfers(workload, tolerance=0.05).sent / play_transfers(workload).sent - 1
    )
    assert 1e-6 < errors.mean() < 0.05


def test_runs_in_threads_give_the_same_bits_as_runs_in_turn():
    workloads = [skewed_exchange(40, seed) for seed in range(4)]
    workloads += [workload_of(*random_transfers(seed, 6, 300)) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(play_transfers, workloads))
    for workload, times in zip(workloads, together, strict=True):
        assert np.array_equal(play_transfers(workload).sent, times.sent)


def test_another_thread_runs_meanwhile_and_its_ctrl_c_stops_the_run(monkeypatch):
    reports, under_way = [], threading.Event()

    def report(_, done):
        reports.append(done)
        under_way.set()

    monkeypatch.setattr(engine.Progress, "count", report)
    presser = threading.Thread(target=lambda: under_way.wait(60) and _thread.interrupt_main())
    presser.start()
    with pytest.raises(KeyboardInterrupt):
        play_transfers(skewed_exchange(300))
    presser.join()
    assert max(reports, default=0) < 300 * 300 / 2


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Transfer(1, [(1, 1.0)]), "Flow 1 crosses link 1, whose bandwidth is 0"),
        (Transfer(1, [(2, 1.0)]), "Flow 1 names link 2"),
        (Transfer(1, after_sent=[7]), "Flow 1 waits for flow 7"),
        (Transfer(1, after_arrived=[1]), "Flow 1 waits for itself"),
        (Transfer(float("nan")), "Flow 1 has the size NaN"),
        (Transfer(1, start=-1), "Flow 1 has the start -1"),
        (Transfer(1, [(0, float("inf"))]), "Flow 1 has the coefficient inf"),
    ],
)
def test_an_error_names_the_flow(second, message):
    with pytest.raises(InputError, match=message):
        play_transfers(workload_of([1, 0], [Transfer(1, ON_LINK_0), second]))


def test_the_flow_named_is_on_the_cycle_not_behind_it():
    transfers = [Transfer(1, after_sent=[other]) for other in (1, 2, 3, 2)]
    with pytest.raises(InputError, match="Flow 2 waits for itself"):
        play_transfers(workload_of([], transfers))


def test_columns_must_be_as_long_as_each_other():
    with pytest.raises(InputError, match="latency has 2 rows, not 1"):
        play_transfers(replace(workload_of([1], [Transfer(1)]), latency=np.zeros(2)))


@pytest.mark.parametrize("tolerance", [-0.1, 1, float("nan"), "1%", None])
def test_a_tolerance_is_a_small_number(tolerance):
    with pytest.raises(InputError, match="tolerance="):
        play_transfers(workload_of([], []), tolerance=tolerance)


def test_too_many_samples_are_refused():
    with pytest.raises(InputError, match="2,500 times or fewer"):
        link_bytes_until(workload_of(np.ones(100_000), []), np.arange(10_000.0))
