"""The engine's model in exact fractions, solved from scratch at every event, and its workloads."""

from collections import defaultdict
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
from railsim._base.columns import Ragged, floats
from railsim.engine.transfers import Transfers


@dataclass
class Transfer:
    size: float
    hops: list[tuple[int, float]] = field(default_factory=list)
    start: float = 0.0
    latency: float = 0.0
    after_sent: list[int] = field(default_factory=list)
    after_arrived: list[int] = field(default_factory=list)


def workload_of(capacity, transfers):
    return Transfers(
        capacity=floats(capacity),
        size=floats([t.size for t in transfers]),
        latency=floats([t.latency for t in transfers]),
        start=floats([t.start for t in transfers]),
        links=Ragged.from_rows([link for link, _ in t.hops] for t in transfers),
        coefficient=floats([share for t in transfers for _, share in t.hops]),
        after_sent=Ragged.from_rows(t.after_sent for t in transfers),
        after_arrived=Ragged.from_rows(t.after_arrived for t in transfers),
    )


def random_transfers(seed, links, count, *, decades=0, waits=0.3):
    """Capacities and transfers with many ties, or with figures spread over `decades`."""
    rng = np.random.default_rng(seed)

    def figure(*usual):
        return float(rng.choice(usual) * (10 ** rng.uniform(0, decades) if decades else 1))

    def earlier(index):
        return rng.integers(0, index, 2).tolist() if index and rng.random() < waits else []

    transfers = [
        Transfer(
            size=figure(0, 1, 1, 2, 3, 7, rng.random() * 10),
            hops=[
                (int(link), figure(1, 1, 1, 2, 0.5, 1 / 3))
                for link in rng.integers(0, links, rng.choice([0, 1, 2, 2, 3, 3, 4]))
            ],
            start=float(rng.choice([0, 0, 0, 1, rng.random() * 5])),
            latency=float(rng.choice([0, 0, 0.5])),
            after_sent=earlier(index),
            after_arrived=earlier(index),
        )
        for index in range(count)
    ]
    return [figure(1, 1, 2, 3) for _ in range(links)], transfers


def fair_rates(capacity, routes):
    """All rates rise together; each stops when one of its links is full."""
    rates, spare = {}, [Fraction(value) for value in capacity]
    while rising := [index for index in routes if index not in rates]:
        load = defaultdict(Fraction)
        for index in rising:
            for link, share in routes[index]:
                load[link] += Fraction(share)
        full = min(load, key=lambda link: spare[link] / load[link])
        level = spare[full] / load[full]
        for index in rising:
            if any(link == full for link, _ in routes[index]):
                rates[index] = level
                for link, share in routes[index]:
                    spare[link] -= Fraction(share) * level
    return rates


def exact_sent_times(capacity, transfers):
    left = {i: Fraction(t.size if t.hops else 0) for i, t in enumerate(transfers)}
    sent, now = {}, Fraction(0)

    def ready_at(transfer):
        return max(
            [Fraction(transfer.start)]
            + [sent[other] for other in transfer.after_sent]
            + [sent[other] + Fraction(transfers[other].latency) for other in transfer.after_arrived]
        )

    while left:
        ready = {
            i: ready_at(transfers[i])
            for i in left
            if sent.keys() >= {*transfers[i].after_sent, *transfers[i].after_arrived}
        }
        begun = [i for i in ready if ready[i] <= now]
        if done := [i for i in begun if left[i] == 0]:
            for i in done:
                sent[i] = now
                del left[i]
            continue
        rates = fair_rates(capacity, {i: transfers[i].hops for i in begun})
        step = min(left[i] / rates[i] if i in rates else ready[i] - now for i in ready)
        now += step
        for i, rate in rates.items():
            left[i] -= rate * step
    return [float(sent[i]) for i in range(len(transfers))]
