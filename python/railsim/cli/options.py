"""The options that several commands share. Each has its flag, its type and its help only here.

A command names an option as the type of a parameter, as in `seed: SeedOption = 0`. A command that
needs the option repeated, or in another panel of its help, derives it with `variant`.
"""

from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from railsim._base.checks import one_of, whole_number
from railsim._base.choices import (
    JobPlacement,
    NetworkName,
    OperationName,
    PriceListName,
    RelayRule,
    RoutingName,
    TechnologyName,
    TrainingPrecision,
)
from railsim._base.errors import InputError
from railsim.fabric import Cluster
from railsim.formats.jobs.hugging_face import read_model
from railsim.training import Model, model

CLUSTER_PANEL = "Cluster"
ROUTING_PANEL = "Routing"
OUTPUT_PANEL = "Output"
OP_HELP = "The collective operation."
SIZE_HELP = "The size of a collective, as nccl-tests counts it, such as 1GiB."
REQUESTS_HELP = "The requests, as a CSV file or as a trace from Azure, Mooncake or BurstGPT."
JOBS_HELP = "The jobs that share the cluster, as a CSV file or the output of sacct --parsable2."
NETWORK_HELP = "How the switches are wired."
_MAX_DRAWS = 100


def option(text: str, *flags: str, panel: str | None = None) -> Any:
    """Declares an option with its help. Without `flags`, its parameter's name gives the flag."""
    return typer.Option(*flags, help=text, rich_help_panel=panel)


def choice(text: str, *literal_types: Any, panel: str | None = None) -> Any:
    """Declares an option whose value must be one of the names in some `Literal` types."""
    return typer.Option(metavar="NAME", rich_help_panel=panel, **_choice_of(text, literal_types))


def _choice_of(text: str, literal_types: Sequence[Any]) -> dict[str, Any]:
    """Returns the arguments that make Typer list the names in `--help`, and check the value.

    Typer's own check would refuse another letter case, and would print its usage as well.
    """
    names = [name for literal in literal_types for name in get_args(literal)]

    def check(parameter: typer.CallbackParam, value: Any) -> Any:
        flag = parameter.opts[0]
        if isinstance(value, list | tuple):
            return [one_of(flag, entry, names) for entry in value]
        return None if value is None else one_of(flag, value, names)

    return {"help": f"{text} One of: {', '.join(names)}.", "parser": str, "callback": check}


def _count(text: str, most: int | None = None) -> Any:
    """Declares an option whose value must be a whole number from 1 up."""

    def check(parameter: typer.CallbackParam, value: int) -> int:
        return whole_number(parameter.opts[0], value, most=most)

    return typer.Option(help=text, callback=check)


def variant(shared: object, more_help: str = "", *, panel: str | None = None) -> Any:
    """Copies the declaration of a shared option, with a further sentence or in another panel."""
    _, declaration = get_args(shared)
    declaration = copy(declaration)
    declaration.help = f"{declaration.help} {more_help}".strip()
    declaration.rich_help_panel = panel or declaration.rich_help_panel
    return declaration


def _cluster_option(text: str, *flags: str) -> Any:
    return option(text, *flags, panel=CLUSTER_PANEL)


def _output_option(text: str, *flags: str) -> Any:
    return option(text, *flags, panel=OUTPUT_PANEL)


# Clusters

GpusOption = Annotated[int | None, _cluster_option("The number of GPUs.")]
DomainOption = Annotated[
    str, _cluster_option("The server or rack, as a catalogue name such as dgx-h100.")
]
DomainSizeOption = Annotated[
    int | None, _cluster_option("The GPUs in a domain, in place of the catalogue's number.")
]
NicBandwidthOption = Annotated[
    str | None,
    _cluster_option("The speed of a NIC, such as 200Gb/s, in place of the catalogue's speed."),
]
NetworkOption = Annotated[
    NetworkName | None, choice(NETWORK_HELP, NetworkName, panel=CLUSTER_PANEL)
]
RadixOption = Annotated[int, _cluster_option("The number of ports on a switch.")]
OversubscriptionOption = Annotated[
    float, _cluster_option("The bandwidth of a leaf's downlinks divided by that of its uplinks.")
]
PlanesOption = Annotated[
    int, _cluster_option("The number of separate networks that each NIC is split over.")
]
PodOption = Annotated[int | None, _cluster_option("The number of GPUs under one set of spines.")]
RailsOption = Annotated[
    int | None, _cluster_option("The number of rails in a domain, in place of one for each NIC.")
]
RelayOption = Annotated[
    RelayRule | None,
    choice(
        "Which GPUs may forward traffic between rails. The default is nccl.",
        RelayRule,
        panel=CLUSTER_PANEL,
    ),
]
TechnologyOption = Annotated[
    TechnologyName | None,
    choice("The technology of the network.", TechnologyName, panel=CLUSTER_PANEL),
]
QueuePairsOption = Annotated[
    int | None,
    _cluster_option("The queue pairs between two NICs, in place of as many as the software opens."),
]
FaultsOption = Annotated[
    float, _cluster_option("The share of the network's parts that are dead, from 0 to 1.")
]
IdealOption = Annotated[bool, _cluster_option("Leave out all latency and overheads.", "--ideal")]
ClusterFilesOption = Annotated[
    list[Path] | None,
    _cluster_option(
        "A file that describes a cluster, such as railsim's TOML, ibnetdiscover's output or a "
        "topology.conf. The names meta, hpn, deepseek and superpod are published clusters.",
        "--cluster",
    ),
]

# Routing

RoutingOption = Annotated[
    RoutingName | None,
    choice(
        "How traffic is spread over paths. By default the technology decides.",
        RoutingName,
        panel=ROUTING_PANEL,
    ),
]
SeedOption = Annotated[
    int, option("The seed of everything random, such as hashes and faults.", panel=ROUTING_PANEL)
]
ToleranceOption = Annotated[
    float | None,
    option(
        "The relative error allowed in times, in return for speed. With 0 they are always exact.",
        panel=ROUTING_PANEL,
    ),
]
DrawsOption = Annotated[int, _count("The number of random draws to run.", most=_MAX_DRAWS)]
SpannedDrawsOption = Annotated[
    int, variant(DrawsOption, "If anything is random, the printed table spans them all.")
]

# Collectives

OpArgument = Annotated[
    OperationName, typer.Argument(metavar="OP", **_choice_of(OP_HELP, [OperationName]))
]
OpOption = Annotated[OperationName, choice(OP_HELP, OperationName)]
SizeArgument = Annotated[str, typer.Argument(help=SIZE_HELP)]
SizeOption = Annotated[str, option(SIZE_HELP)]
RanksOption = Annotated[
    str | None, option("The GPUs that take part, such as 0-7,16,24. By default all do.")
]
RootOption = Annotated[
    int, option("The root of a broadcast or a reduce, as a position among the ranks.")
]

# Models, requests and jobs

ModelOption = Annotated[
    str | None,
    option("The model, as a catalogue name such as llama3-70b or a Hugging Face config.json."),
]
GlobalBatchOption = Annotated[
    int, option("The number of sequences in a training step.", "--global-batch", "--batch")
]
SeqLenOption = Annotated[
    int | None, option("The tokens in a training sequence, in place of the model's usual number.")
]
TrainingPrecisionOption = Annotated[
    TrainingPrecision, choice("The number format of the matrix products.", TrainingPrecision)
]
TpOption = Annotated[int | None, option("The degree of tensor parallelism.")]
EpOption = Annotated[int | None, option("The degree of expert parallelism.")]
DpOption = Annotated[int | None, option("The number of data-parallel replicas.")]
SkewOption = Annotated[float, option("How unevenly tokens go to experts. With 0 they go evenly.")]
TtftOption = Annotated[str, option("The limit on the mean time to a request's first token.")]
TpotOption = Annotated[str, option("The limit on the mean time for each further token.")]
PlacementOption = Annotated[
    JobPlacement, choice("How the scheduler picks the GPUs for a job.", JobPlacement)
]
DaysOption = Annotated[float, option("The number of days to simulate.")]
PricesOption = Annotated[
    Path | None,
    typer.Option(
        metavar="NAME|FILE",
        help=f"The price list: {', '.join(get_args(PriceListName))}, or a TOML file of your own. "
        "The default is paper, which has the Rail-only paper's prices.",
    ),
]

# Output

TopOption = Annotated[int, _count("The number of best results to list.")]
JsonOption = Annotated[bool, _output_option("Print the rows as JSON, in plain units.", "--json")]
CsvOption = Annotated[bool, _output_option("Print the rows as CSV, in plain units.", "--csv")]
ReportOption = Annotated[
    Path | None, _output_option("Write an HTML report with charts to this file.")
]
PerfettoOption = Annotated[
    Path | None,
    _output_option("Write a timeline for Perfetto to this file.", "--perfetto", "--trace"),
]
CablesOption = Annotated[
    Path | None, _output_option("Write each cable's ends and length to this CSV file.")
]
RowsFileOption = Annotated[
    Path | None, _output_option("Write the times of each request or job to this CSV file.")
]
CheckOption = Annotated[
    bool, _output_option("End with exit code 1 if anything is wrong, for scripts.", "--check")
]


def is_given(context: typer.Context, name: str) -> bool:
    """Whether the user wrote the option of this parameter on the command line."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def refuse_given(context: typer.Context, names: Sequence[str], message: str) -> None:
    """Refuses any of these options that the user wrote. Its name replaces `{}` in the message."""
    for name in names:
        if is_given(context, name):
            raise InputError(message.format(name.replace("_", "-")))


def seeds_to_run(first_seed: int, draws: int, *, is_random: bool, is_printed: bool) -> range:
    """Lists the seeds to run. Only a table that is printed for people can span several."""
    return range(first_seed, first_seed + (draws if is_random and is_printed else 1))


def describe_seeds(seeds: range) -> str:
    return f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"


def model_from(text: str, seq_len: int | None = None) -> Model:
    """Loads the model of `--model`, which is a catalogue name or a Hugging Face config."""
    if text.lower().endswith(".json") or "/" in text or Path(text, "config.json").is_file():
        return read_model(text, seq_len=seq_len)
    return model(text) if seq_len is None else model(text, seq_len=seq_len)


def gpu_numbers(text: str | None, cluster: Cluster) -> list[int] | None:
    """Lists the GPUs that the text of `--ranks` names."""
    if text is None:
        return None
    numbers: list[int] = []
    try:
        for entry in text.split(","):
            first, _, last = entry.partition("-")
            # A longer range has a GPU out of range anyway, and must not fill the memory.
            numbers += range(int(first), int(last or first) + 1)[: cluster.n_gpus + 1]
    except ValueError:
        raise InputError(
            f"--ranks {text[:80]!r} is not a list of GPUs. Write it as 0-7,16,24."
        ) from None
    return numbers
