"""Options that several commands share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from railsim import hardware
from railsim._base.divisors import floor_power_of_two
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.fabric.topologies.builders import build
from railsim.fabric.topologies.design import NETWORKS
from railsim.formats.clusters import read_cluster
from railsim.formats.jobs.hugging_face import read_model
from railsim.hardware.technology import technology_of
from railsim.training import Model, model

Op = Annotated[str, typer.Argument(help="all_reduce, all_gather, all_to_all and so on.")]
Size = Annotated[str, typer.Argument(help="As in nccl-tests, such as 1GiB.")]
Ranks = Annotated[str | None, typer.Option(help="GPU numbers, such as 0-7,16,24.")]
Root = Annotated[int, typer.Option(help="A place among the ranks.")]
_RELAY = "Who forwards between rails: nccl (the default), domain, job or none."
Relay = Annotated[str | None, typer.Option(help=_RELAY)]
Draws = Annotated[
    int,
    typer.Option(min=1, max=100, help="Seeds that the printed table spans, if anything is drawn."),
]
GlobalBatch = Annotated[int, typer.Option("--global-batch", "--batch", help="Sequences a step.")]
SeqLen = Annotated[int | None, typer.Option(help="Tokens a sequence, if not the model's own.")]
PricesFile = Annotated[Path | None, typer.Option("--prices", help="paper, shop or a TOML file.")]
Placement = Annotated[str, typer.Option(help="Of jobs: packed, first_fit or random.")]
_ROUTING = "spray, ecmp or nonminimal, if not the technology's own."
Routing = Annotated[Any, typer.Option(help=_ROUTING, parser=str, metavar="TEXT")]
TECHNOLOGY = "infiniband (the default), roce or ultra_ethernet."
QUEUE_PAIRS = "Hashed flows between two NICs, if not as many as the software opens."
Seed = Annotated[int, typer.Option(help="For everything random.")]
Tolerance = Annotated[
    float | None,
    typer.Option(help="The relative error allowed in times, for speed. 0 is always exact."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.", rich_help_panel="Output")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.", rich_help_panel="Output")]


_FILES = "A file, or meta, hpn, deepseek or superpod."


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Cluster")


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """What a command line says of its clusters."""

    gpus: Annotated[int | None, _option("How many GPUs.")] = None
    domain: Annotated[str, _option("A catalogue entry.")] = "dgx-h100"
    network: Annotated[str | None, _option("rail-only, rail-optimized or fat-tree.")] = None
    domain_size: Annotated[int | None, _option("GPUs a domain, if not its own.")] = None
    radix: Annotated[int, _option("Ports a switch.")] = 64
    oversubscription: Annotated[float, _option("A leaf's downlinks over its uplinks.")] = 1.0
    planes: Annotated[int, _option("Separate networks a NIC.")] = 1
    pod: Annotated[int | None, _option("GPUs under one set of spines.")] = None
    rails: Annotated[int | None, _option("Rails a domain, if not one a NIC.")] = None
    relay: Annotated[str | None, _option(_RELAY)] = None
    technology: Annotated[str | None, _option(TECHNOLOGY)] = None
    queue_pairs: Annotated[int | None, _option(QUEUE_PAIRS)] = None
    faults: Annotated[float, _option("The share of the network's parts that are dead.")] = 0.0
    ideal: Annotated[bool, _option("No latency and no overheads.", "--ideal")] = False
    files: Annotated[list[Path] | None, _option(_FILES, "--cluster")] = None

    def several(self, networks: Sequence[str] = NETWORKS) -> list[Cluster]:
        return self.drawn(self.built(networks), seed=0)

    def built(self, networks: Sequence[str] = NETWORKS) -> list[Cluster]:
        """The clusters in the files, or the network named, or else one of each of `networks`."""
        name = None if self.technology is None else technology_of(self.technology).name
        wired = self._wired(networks)
        return [one.with_technology(name, queue_pairs=self.queue_pairs) for one in wired]

    def _wired(self, networks: Sequence[str]) -> list[Cluster]:
        unit = hardware.domain(self.domain, size=self.domain_size)
        if self.files:
            self._refuse_what_a_file_says()
            return [read_cluster(path, like=unit) for path in self.files]
        if self.gpus is None:
            raise InputError("Which cluster? Give --gpus, as in --gpus 1024, or --cluster FILE.")
        design = (unit, self.gpus, self.radix, self.oversubscription, self.planes, self.relay)
        chosen = [self.network] if self.network else networks
        return [build(one, *design, pod=self.pod, rails=self.rails) for one in chosen]

    def drawn(self, clusters: list[Cluster], seed: int) -> list[Cluster]:
        """The clusters with this seed's draw of the faults, and ideal if the options say so."""
        if self.faults:
            clusters = [one.fail(share=self.faults, seed=seed) for one in clusters]
        return [cluster.ideal() if self.ideal else cluster for cluster in clusters]

    def holding(self, gpus: int) -> "ClusterOptions":
        """With the fewest whole domains that have `gpus`, unless the options give a size."""
        if self.files or self.gpus is not None:
            return self
        size = hardware.domain(self.domain, size=self.domain_size).size
        return replace(self, gpus=-(-gpus // size) * size)

    def in_powers_of_two(self) -> tuple["ClusterOptions", list[str]]:
        """As jobs use racks of 72: only 64 GPUs of each, if the count of GPUs asks for that.

        The second value is a note that says so, or none.
        """
        size = hardware.domain(self.domain).size
        if self.files or self.domain_size or not self.gpus or self.gpus % size == 0:
            return self, []
        used = floor_power_of_two(min(size, max(self.gpus, 1)))
        if size.bit_count() == 1 or self.gpus % used:
            return self, []
        note = f"The job uses {used} of the {size} GPUs of each {self.domain}."
        return replace(self, domain_size=used), [note]

    def one(self, network: str = NETWORKS[0], seed: int = 0) -> Cluster:
        """Of this network, unless the options say otherwise."""
        cluster, *others = self.drawn(self.built([network]), seed)
        if others:
            raise InputError("This command takes one cluster. Give --cluster once.")
        return cluster

    def _refuse_what_a_file_says(self) -> None:
        for name in (
            "gpus",
            "network",
            "radix",
            "oversubscription",
            "planes",
            "pod",
            "rails",
            "relay",
        ):
            if getattr(self, name) != getattr(ClusterOptions, name):
                raise InputError(f"--cluster says what --{name} would. Drop one of the two.")


def with_cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command each field of `ClusterOptions` as an option, and hands it them as `given`."""
    shared = inspect.signature(ClusterOptions).parameters
    own = [one for one in inspect.signature(command).parameters.values() if one.name != "given"]
    parameters = [*own, *shared.values()]

    @wraps(command)
    def with_options(**values: Any) -> None:
        command(ClusterOptions(**{name: values.pop(name) for name in shared}), **values)

    # Typer reads a command's options from these two.
    with_options.__dict__["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {one.name: one.annotation for one in parameters}
    return with_options


def seeds_shown(first: int, draws: int, *, is_drawn: bool, is_printed: bool) -> tuple[range, str]:
    """The seeds to run, and the words for them in a title. Files and programs get only one."""
    seeds = range(first, first + (draws if is_drawn and is_printed else 1))
    words = f"; seeds {first} to {seeds[-1]}" if len(seeds) > 1 else f"; seed {first}"
    return seeds, words * is_drawn


def is_given(context: typer.Context, name: str) -> bool:
    """Whether the command line has this option."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def refuse_given(context: typer.Context, names: Sequence[str], message: str) -> None:
    """Refuses any of these options that the command line has. Its flag fills the message's gap."""
    for name in names:
        if is_given(context, name):
            raise InputError(message.format(name.replace("_", "-")))


def model_from(given: str, seq_len: int | None = None) -> Model:
    """A catalogue name, or a Hugging Face config."""
    if given.lower().endswith(".json") or "/" in given or Path(given, "config.json").is_file():
        return read_model(given, seq_len=seq_len)
    return model(given, **({} if seq_len is None else {"seq_len": seq_len}))


def gpu_numbers(text: str | None, cluster: Cluster) -> list[int] | None:
    """What `--ranks` lists."""
    if text is None:
        return None
    numbers: list[int] = []
    try:
        for stretch in text.split(","):
            first, _, last = stretch.partition("-")
            numbers += range(int(first), int(last or first) + 1)[: cluster.n_gpus + 1]
    except ValueError:
        raise InputError(
            f"--ranks {text[:80]!r} is no list of GPUs. Write it as 0-7,16,24."
        ) from None
    return numbers
