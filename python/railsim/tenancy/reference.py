"""The reference, which is the cluster on which the jobs' durations hold."""

from dataclasses import replace
from typing import NamedTuple

from railsim import hardware
from railsim._base.divisors import ceil_div
from railsim._base.errors import InputError, NoRouteError
from railsim.fabric import Cluster, check_cluster, rail_optimized
from railsim.hardware import Domain
from railsim.tenancy.jobs import JobProgram
from railsim.tenancy.placement import FreeGpus
from railsim.tenancy.rounds import play_round
from railsim.workloads import Settings
from railsim.workloads.ops import Ops

ReferenceLike = Cluster | Domain | str | None


class ReferenceRound(NamedTuple):
    """One round of a program that runs alone and packed on the reference."""

    time: float
    loop: Ops
    """The round as a few repeated ops on ranks."""


class Reference:
    """Times each program on the reference once, however many clusters are compared with it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = as_shared_cluster(cluster)
        self._rounds: dict[JobProgram, ReferenceRound] = {}

    @staticmethod
    def of(reference: ReferenceLike, cluster: Cluster) -> "Reference":
        """Makes the reference for a cluster. A domain stands for a non-blocking network."""
        if not isinstance(reference, Domain | str | None):
            return Reference(check_cluster(reference, "reference"))
        if reference is None:
            domain = _catalogue_entry(cluster.domain)
        else:
            domain = hardware.domain(reference)
        network = replace(
            non_blocking_cluster(domain, cluster.n_gpus), as_written=cluster.as_written
        )
        if cluster.as_written:
            # A file's links have no packet overheads, so for a fair comparison these have none.
            network = replace(network, fabric=replace(network.fabric, is_fluid=True))
        return Reference(network.ideal() if cluster.is_ideal else network)

    def round_of(self, program: JobProgram) -> ReferenceRound:
        if program not in self._rounds:
            self._rounds[program] = self._play_packed(program)
        return self._rounds[program]

    def _play_packed(self, program: JobProgram) -> ReferenceRound:
        """Plays a round on the first packed offer of the empty reference that has routes."""
        empty = FreeGpus(self.cluster)
        problem = f"has only {empty.count:,} GPUs"
        for width in empty.widths(program.gpus):
            for gpus in empty.offers(program.gpus, width):
                try:
                    played = play_round(program, self.cluster, Settings(), gpus)
                except NoRouteError:
                    problem = "has no route for the job's traffic"
                else:
                    return ReferenceRound(played.time, played.loop().on_ranks(gpus))
        raise InputError(
            f"A {program.kind} job of {program.gpus:,} GPUs cannot run on the reference, which "
            f"{problem}. Use a larger or a healthier reference, or name only its domain."
        )


def non_blocking_cluster(domain: Domain, gpus: int) -> Cluster:
    """Builds a non-blocking rail-optimized network with at least this many GPUs."""
    return rail_optimized(domain, gpus=ceil_div(gpus, domain.size) * domain.size)


def work_unit_of(reference: Domain) -> str:
    """Names the unit of work, such as "H100 hours"."""
    return f"{reference.gpu.name.upper()} hours"


def as_shared_cluster(cluster: Cluster) -> Cluster:
    """Returns the cluster with a relay rule under which no job relays through another job's GPU."""
    if cluster.border:
        raise InputError(
            f"{cluster.name} has GPUs of several vendors. Give tenants one of its parts at a time."
        )
    if cluster.relay != "domain" or cluster.is_plain_graph:
        return cluster
    return replace(cluster, fabric=replace(cluster.fabric, chosen_relay="job"))


def _catalogue_entry(domain: Domain) -> Domain:
    """Returns the catalogue's entry of the same name, or else its first entry with the same GPU."""
    entries = [hardware.domain(name) for name in hardware.domain_names()]
    return min(
        entries, key=lambda entry: (entry.name != domain.name, entry.gpu.name != domain.gpu.name)
    )
