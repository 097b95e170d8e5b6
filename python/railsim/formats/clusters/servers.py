"""Applies the user's options to the hosts of an operator's file, and groups hosts in racks."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from itertools import groupby
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.fabric.survey.records import SurveyedHost
from railsim.formats.clusters.host_lists import abbreviated_names, natural_order
from railsim.hardware import Domain

MAX_SURVEYED_GPUS = 262_144
HOW_TO_NAME_HOSTS = "hosts= (--hosts for railsim wiring)"


class ServerOptions(NamedTuple):
    """The options of `read_cluster` that supply what an operator's file does not say."""

    like: Domain
    hosts: list[str] | None = None
    nics: list[str] | None = None

    @property
    def nics_per_host(self) -> int:
        return max(self.like.nics * self.like.host_size // self.like.size, 1)

    @property
    def hosts_per_rack(self) -> int:
        return max(self.like.size // self.like.host_size, 1)

    def choose_hosts(self, known: Collection[str]) -> tuple[list[str], list[str]]:
        """Returns the GPU hosts in order, and a note on any names in `hosts` that the file lacks.

        These are the `known` hosts that the option `hosts` names, in its order. Without that
        option, they are all the `known` hosts, sorted by name.
        """
        if self.hosts is None:
            found = sorted(known, key=natural_order)
            notes = []
        else:
            by_key = {host_key(name): name for name in known} | {name: name for name in known}
            matches = {name: by_key.get(name) or by_key.get(host_key(name)) for name in self.hosts}
            found = list(dict.fromkeys(filter(None, matches.values())))
            if not found:
                raise InputError(
                    f"The file has none of the hosts {abbreviated_names(self.hosts)}. It has "
                    f"{abbreviated_names(sorted(known, key=natural_order))}."
                )
            absent = [name for name, match in matches.items() if not match]
            notes = [f"The file lacks these hosts: {abbreviated_names(absent)}."] if absent else []
        if (gpus := len(found) * self.like.host_size) > MAX_SURVEYED_GPUS:
            raise InputError(
                f"The file's hosts have {gpus:,} GPUs, and the limit is {MAX_SURVEYED_GPUS:,}. "
                f"Name fewer in {HOW_TO_NAME_HOSTS}."
            )
        return found, notes

    def in_racks(
        self, reference_names: Mapping[str, str], leaves: Mapping[str, Hashable]
    ) -> tuple[tuple[SurveyedHost, ...], list[str]]:
        """Puts hosts into NVLink domains when the file does not, and returns a note on the rule.

        Args:
            reference_names: Maps each host, in order, to the name from which its rack is guessed.
                That is the host's name, or a neighbour's name if the file does not name the host.
            leaves: Maps each host to a value that is equal for hosts that share their leaves.
        """
        size = self.hosts_per_rack
        if size == 1:
            return tuple(SurveyedHost(name, name) for name in reference_names), []
        prefixes = {
            host: re.sub(r"[0-9]*$", "", _without_dns_domain(name))
            for host, name in reference_names.items()
        }
        counts = Counter(prefixes.values())
        runs = [list(run) for _, run in groupby(reference_names, leaves.get)]
        if self.hosts is not None:
            position = {host_key(name): number for number, name in enumerate(self.hosts)}
            racks = {host: f"rack{position[host_key(host)] // size}" for host in reference_names}
            rule = f"each {size} names in hosts="
        elif len(counts) > 1 and 1 < max(counts.values()) <= size:
            racks = prefixes
            rule = "the hosts whose names differ only in their last number"
        elif max(map(len, runs)) == size and len(runs) == len(set(leaves.values())):
            racks = {host: f"rack{number}" for number, run in enumerate(runs) for host in run}
            rule = "the hosts that share their leaves"
        else:
            racks = {host: f"rack{number // size}" for number, host in enumerate(reference_names)}
            rule = f"each {size} hosts in the order of their names"
        note = f"The file does not show NVLink domains. A rack is taken to be {rule}."
        return tuple(SurveyedHost(*pair) for pair in racks.items()), [note]


def host_key(name: str) -> str:
    """Normalizes a host name, as tools differ in letter case and in printing the DNS domain."""
    return _without_dns_domain(name).lower()


def _without_dns_domain(name: str) -> str:
    """Cuts a name at its first dot, unless it is an IP address."""
    return name if name.replace(".", "").isdigit() else name.partition(".")[0]
