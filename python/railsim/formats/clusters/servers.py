"""What the user says of the servers in an operator's file, and how hosts make up racks."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from itertools import groupby
from typing import NamedTuple

from railsim._base.errors import InputError
from railsim.fabric.survey.records import SurveyedHost
from railsim.formats.clusters.host_lists import natural_order, some_names
from railsim.hardware import Domain

MAX_SURVEYED_GPUS = 262_144
HOW_TO_NAME_HOSTS = "hosts= (--hosts for railsim wiring)"


class ServerOptions(NamedTuple):
    """The options of `read_cluster` that complete an operator's file."""

    like: Domain
    hosts: list[str] | None = None
    nics: list[str] | None = None

    @property
    def nics_per_host(self) -> int:
        return max(self.like.nics * self.like.host_size // self.like.size, 1)

    @property
    def hosts_per_rack(self) -> int:
        return max(self.like.size // self.like.host_size, 1)

    def chosen(self, known: Collection[str]) -> tuple[list[str], list[str]]:
        """The known hosts that `hosts` names, in its order, or else all in that of their names.

        The second value has a note on the names that the file lacks, if there are any.
        """
        if self.hosts is None:
            found, notes = sorted(known, key=natural_order), []
        else:
            by_key = {host_key(name): name for name in known} | {name: name for name in known}
            matches = {name: by_key.get(name) or by_key.get(host_key(name)) for name in self.hosts}
            found = list(dict.fromkeys(filter(None, matches.values())))
            if not found:
                raise InputError(
                    f"The file has none of the hosts {some_names(self.hosts)}. It has "
                    f"{some_names(sorted(known, key=natural_order))}."
                )
            absent = [name for name, match in matches.items() if not match]
            notes = [f"The file lacks these hosts: {some_names(absent)}."] if absent else []
        if (gpus := len(found) * self.like.host_size) > MAX_SURVEYED_GPUS:
            raise InputError(
                f"The file's hosts have {gpus:,} GPUs, and the limit is {MAX_SURVEYED_GPUS:,}. "
                f"Name fewer in {HOW_TO_NAME_HOSTS}."
            )
        return found, notes

    def in_racks(
        self, goes_by: Mapping[str, str], leaves: Mapping[str, Hashable]
    ) -> tuple[tuple[SurveyedHost, ...], list[str]]:
        """Puts hosts into NVLink domains where the file does not, with a note on how.

        Args:
            goes_by: For each host in order, its own name, or a neighbour's if the file gives none.
            leaves: A value for each host, which is equal for those that share their leaves.
        """
        size = self.hosts_per_rack
        if size == 1:
            return tuple(SurveyedHost(name, name) for name in goes_by), []
        prefixes = {host: re.sub(r"[0-9]*$", "", _short(name)) for host, name in goes_by.items()}
        counts = Counter(prefixes.values())
        runs = [list(run) for _, run in groupby(goes_by, leaves.get)]
        if self.hosts is not None:
            place = {host_key(name): number for number, name in enumerate(self.hosts)}
            racks = {host: f"rack{place[host_key(host)] // size}" for host in goes_by}
            rule = f"each {size} names in hosts="
        elif len(counts) > 1 and 1 < max(counts.values()) <= size:
            racks, rule = prefixes, "the hosts whose names differ only in their last number"
        elif max(map(len, runs)) == size and len(runs) == len(set(leaves.values())):
            racks = {host: f"rack{number}" for number, run in enumerate(runs) for host in run}
            rule = "the hosts that share their leaves"
        else:
            racks = {host: f"rack{number // size}" for number, host in enumerate(goes_by)}
            rule = f"each {size} hosts in the order of their names"
        note = f"The file does not show NVLink domains. A rack is taken to be {rule}."
        return tuple(SurveyedHost(*pair) for pair in racks.items()), [note]


def host_key(name: str) -> str:
    """Tools differ in a host name's letter case, and in whether they print its DNS domain."""
    return _short(name).lower()


def _short(name: str) -> str:
    return name if name.replace(".", "").isdigit() else name.partition(".")[0]
