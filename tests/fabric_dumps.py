"""Writes fabrics as ibnetdiscover prints them, by the format strings of its source."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import polars as pl
import railsim as rs

RATES = {100: "4xEDR", 200: "4xHDR", 400: "4xNDR", 800: "4xXDR"}


@dataclass(eq=False)
class Cable:
    """`near` is a switch's name, or an adapter's description if `guid` numbers that adapter."""

    near: str
    switch: str
    rate: str = "4xNDR"
    guid: int | None = None
    port: int | None = None
    link: int | None = None
    """Its row in the links of the cluster that it came from."""


@dataclass
class Dump:
    cables: list[Cable] = field(default_factory=list)
    radix: int = 64
    adapters: int = 0

    @staticmethod
    def of(cluster, devices=None, host="node{:03}"):
        """The cables of a built cluster. A NIC with several links is one adapter."""
        size, dump = cluster.domain.host_size, Dump(radix=int(cluster.switches["radix"].max()))
        devices = devices or [f"mlx5_{place}" for place in range(size)]
        fabric, guids = cluster.fabric, {}
        upward = cluster.links.filter(pl.Series(fabric.climbs), pl.col("kind") != "domain")
        for link, src, dst, kind, bandwidth, _ in upward.rows():
            rate = RATES[round(bandwidth * 8e-9)]
            if kind == "nic":
                number, place = divmod(int(src.removeprefix("gpu")), size)
                cable = dump.plug(f"{host.format(number)} {devices[place]}", dst, rate)
                cable.guid, cable.link = guids.setdefault(src, cable.guid), link
            else:
                dump.cables.append(Cable(src, dst, rate, link=link))
        return dump

    def plug(self, description, switch, rate="4xNDR", port=None):
        self.adapters += 1
        self.cables.append(Cable(description, switch, rate, self.adapters, port))
        return self.cables[-1]

    def cable(self, near, switch=None):
        return next(c for c in self.cables if c.near == near and switch in (None, c.switch))

    def unplug(self, near, switch=None):
        self.cables.remove(cable := self.cable(near, switch))
        return cable

    def swap(self, one, other):
        one, other = self.cable(one), self.cable(other)
        one.switch, other.switch = other.switch, one.switch

    def text(self, seed=None):
        """Switches come first, as they do in a real dump, unless a seed shuffles the records."""
        ids, described, used, lines = {}, {}, Counter(), defaultdict(dict)

        def end(name, guid, port=None):
            key = guid or name
            ids.setdefault(key, f"H-{guid:016x}" if guid else f"S-{len(ids) + 2**40:016x}")
            described[key] = name if guid else f"MF0;{name}:MQM9700/U1"
            used[key] += 1
            return key, port or used[key]

        for cable in self.cables:
            ends = end(cable.near, cable.guid), end(cable.switch, None, cable.port)
            for (key, port), (peer, peer_port) in (ends, ends[::-1]):
                own, far = (f"({one:x}) " if isinstance(one, int) else "" for one in (key, peer))
                lines[key][port] = (
                    f'[{port}]{own}\t"{ids[peer]}"[{peer_port}]{far}\t\t# '
                    f'{"lid 7 lmc 0 " if own else ""}"{described[peer]}" lid 9 {cable.rate}\n'
                )
        records = []
        for key in sorted(lines, key=lambda key: isinstance(key, int)):
            kind, ports = ("Ca", used[key]) if isinstance(key, int) else ("Switch", self.radix + 1)
            records.append(
                f"\nvendid=0x2c9\ndevid=0x1021\n{kind.lower()}guid=0x{ids[key][2:]}\n"
                f'{kind}\t{ports} "{ids[key]}"\t\t# "{described[key]}"'
                f"{' enhanced port 0 lid 1 lmc 0' if kind == 'Switch' else ''}\n"
                + "".join(line for _, line in sorted(lines[key].items()))
            )
        if seed is not None:
            random.Random(seed).shuffle(records)
        return "#\n# Topology file: generated on Mon Jan  5 09:00:00 2026\n#\n" + "".join(records)

    def saved(self, folder, seed=None):
        (path := folder / "fabric.ibnetdiscover").write_text(self.text(seed))
        return path

    def read(self, folder, seed=None, **options):
        return rs.read_cluster(self.saved(folder, seed), **options)
