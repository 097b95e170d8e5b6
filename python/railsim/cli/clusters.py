"""Turns the cluster options of a command line into clusters."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, get_args

from railsim import hardware
from railsim._base.choices import NetworkName
from railsim._base.divisors import ceil_div, floor_power_of_two
from railsim._base.errors import InputError
from railsim.cli import options
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import build_clos
from railsim.formats.clusters import read_cluster

_ALL_NETWORKS: tuple[NetworkName, ...] = get_args(NetworkName)
_SET_BY_A_FILE = (
    "gpus",
    "nic_bandwidth",
    "network",
    "radix",
    "oversubscription",
    "planes",
    "pod",
    "rails",
    "relay",
)


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """The options that describe a command's clusters."""

    gpus: options.GpusOption = None
    domain: options.DomainOption = "dgx-h100"
    domain_size: options.DomainSizeOption = None
    nic_bandwidth: options.NicBandwidthOption = None
    network: options.NetworkOption = None
    radix: options.RadixOption = 64
    oversubscription: options.OversubscriptionOption = 1.0
    planes: options.PlanesOption = 1
    pod: options.PodOption = None
    rails: options.RailsOption = None
    relay: options.RelayOption = None
    technology: options.TechnologyOption = None
    queue_pairs: options.QueuePairsOption = None
    faults: options.FaultsOption = 0.0
    ideal: options.IdealOption = False
    files: options.ClusterFilesOption = None

    def clusters(self, seed: int) -> list[Cluster]:
        """Builds the clusters of a command that compares networks. `seed` draws the faults."""
        return self.with_faults(self.as_wired(), seed)

    def cluster(self, seed: int, default_network: NetworkName = "rail-only") -> Cluster:
        """Builds the cluster of a command that takes only one. `seed` draws the faults."""
        cluster, *others = self.with_faults(self.as_wired([default_network]), seed)
        if others:
            raise InputError("This command takes one cluster. Give --cluster once.")
        return cluster

    def as_wired(self, default_networks: Sequence[NetworkName] = _ALL_NETWORKS) -> list[Cluster]:
        """Builds the clusters as they are before `--faults` and `--ideal` apply.

        They are those of `--cluster`, or else that of `--network`, or else the default networks.
        """
        return [
            cluster.with_technology(self.technology, queue_pairs=self.queue_pairs)
            for cluster in self._read_or_build(default_networks)
        ]

    def with_faults(self, clusters: list[Cluster], seed: int) -> list[Cluster]:
        """Applies `--faults`, as drawn with this seed, and then `--ideal`."""
        if self.faults:
            clusters = [cluster.fail(share=self.faults, seed=seed) for cluster in clusters]
        return [cluster.ideal() if self.ideal else cluster for cluster in clusters]

    def sized_for(self, job_gpus: int) -> "ClusterOptions":
        """Sets `gpus` to the fewest whole domains that hold a job, unless a size was given."""
        if self.files or self.gpus is not None:
            return self
        domain_size = hardware.domain(self.domain, size=self.domain_size).size
        return replace(self, gpus=ceil_div(job_gpus, domain_size) * domain_size)

    def with_partly_used_racks(self) -> tuple["ClusterOptions", list[str]]:
        """Uses only a power of two of each domain's GPUs, if `--gpus` fits only that way.

        Jobs commonly use 64 of the 72 GPUs of a rack, so `--gpus 256` means four racks.

        Returns:
            The options, and a note if they were changed.
        """
        size = hardware.domain(self.domain).size
        if self.files or self.domain_size or not self.gpus or self.gpus % size == 0:
            return self, []
        used = floor_power_of_two(min(size, max(self.gpus, 1)))
        is_power_of_two = size.bit_count() == 1
        if is_power_of_two or self.gpus % used:
            return self, []
        note = f"The job uses {used} of the {size} GPUs of each {self.domain}."
        return replace(self, domain_size=used), [note]

    def _read_or_build(self, default_networks: Sequence[NetworkName]) -> list[Cluster]:
        domain = hardware.domain(
            self.domain, size=self.domain_size, nic_bandwidth=self.nic_bandwidth
        )
        if self.files:
            self._refuse_options_that_a_file_sets()
            return [read_cluster(path, like=domain) for path in self.files]
        if self.gpus is None:
            raise InputError("Which cluster? Give --gpus, as in --gpus 1024, or --cluster FILE.")
        return [
            build_clos(
                network,
                domain,
                self.gpus,
                radix=self.radix,
                oversubscription=self.oversubscription,
                planes=self.planes,
                relay=self.relay,
                pod=self.pod,
                rails=self.rails,
            )
            for network in ([self.network] if self.network else default_networks)
        ]

    def _refuse_options_that_a_file_sets(self) -> None:
        for name in _SET_BY_A_FILE:
            if getattr(self, name) != getattr(ClusterOptions, name):
                flag = "--" + name.replace("_", "-")
                raise InputError(f"--cluster already sets what {flag} would. Drop one of the two.")


def with_cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds an option to a command for each field of `ClusterOptions`.

    The command receives their values together, as its first argument.
    """
    shared = inspect.signature(ClusterOptions).parameters
    _, *own_parameters = inspect.signature(command).parameters.values()
    parameters = [*own_parameters, *shared.values()]

    @wraps(command)
    def with_options(**values: Any) -> None:
        command(ClusterOptions(**{name: values.pop(name) for name in shared}), **values)

    # Typer reads a command's options from these two attributes.
    with_options.__dict__["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return with_options
