"""Converts a survey to and from the table `survey` of a cluster's TOML file."""

from collections import Counter
from typing import Any, NamedTuple, TypeVar, get_type_hints

from railsim._base.checks import shown, string, whole_number
from railsim._base.errors import InputError
from railsim._base.files import errors_located_at
from railsim._base.toml_files import as_list, with_known_keys
from railsim._base.units import parse_bandwidth
from railsim.fabric.survey.records import NicCable, Survey, SurveyedHost, Trunk
from railsim.fabric.survey.switch_graph import SwitchGraph
from railsim.fabric.topologies.builders import MAX_RADIX
from railsim.formats.clusters.servers import MAX_SURVEYED_GPUS

SURVEY_VERSION = 1
_MAX_SLOTS = 256
_KEYS = ["version", "slots", "notes", "hosts", "switches", "nics", "trunks"]
_RowType = TypeVar("_RowType")


class _SwitchRow(NamedTuple):
    name: str
    radix: int


def survey_to_table(survey: Survey) -> dict[str, Any]:
    switches = [_SwitchRow(*pair) for pair in survey.switches.items()]
    rows: dict[str, Any] = {"hosts": survey.hosts, "switches": switches}
    rows |= {"nics": survey.nics, "trunks": survey.trunks}
    table = {"version": SURVEY_VERSION, "slots": survey.slots, "notes": list(survey.notes)}
    return table | {key: [record._asdict() for record in records] for key, records in rows.items()}


def survey_from_table(table: object) -> Survey:
    version = table.get("version") if isinstance(table, dict) else None
    if version not in (None, SURVEY_VERSION):
        raise InputError(
            f"The survey has {shown('version', version)}, and this railsim reads version "
            f"{SURVEY_VERSION}. Upgrade railsim."
        )
    settings = with_known_keys("survey", table, _KEYS)
    survey = Survey(
        hosts=_read_rows(SurveyedHost, "hosts", settings),
        slots=whole_number("slots", settings.get("slots"), most=_MAX_SLOTS),
        switches=dict(_read_rows(_SwitchRow, "switches", settings)),
        nics=_read_rows(NicCable, "nics", settings),
        trunks=_read_rows(Trunk, "trunks", settings),
        notes=tuple(string("note", note) for note in as_list(settings.get("notes", []))),
    )
    _check_consistency(survey)
    return survey


def _read_rows(
    row_type: type[_RowType], key: str, settings: dict[str, Any]
) -> tuple[_RowType, ...]:
    """Reads a list of tables as named tuples, and checks each cell against its field's type."""
    types = get_type_hints(row_type)
    rows = []
    for number, entry in enumerate(as_list(settings.get(key, []))):
        with errors_located_at(f"survey.{key}, row {number}"):
            is_as_saved = isinstance(entry, dict) and entry.keys() == types.keys()
            cells = entry if is_as_saved else with_known_keys(key, entry, types)
            values = [_read_cell(name, cells.get(name), types[name]) for name in types]
            rows.append(row_type(*values))
    return tuple(rows)


def _read_cell(name: str, value: object, cell_type: type) -> object:
    if cell_type is str:
        return string(name, value)
    if cell_type is int:
        return whole_number(name, value, least=0, most=MAX_RADIX)
    # The only fields of another type are bandwidths.
    return parse_bandwidth(name, value)


def _check_consistency(survey: Survey) -> None:
    """Refuses a survey whose tables contradict each other, as they may after an edit."""
    if len(survey.hosts) * survey.slots > 2 * MAX_SURVEYED_GPUS:
        raise InputError(f"A survey has at most {2 * MAX_SURVEYED_GPUS:,} compute ports.")
    hosts = Counter(host.name for host in survey.hosts)
    host_slots = Counter(f"{nic.host} slot {nic.slot}" for nic in survey.nics)
    cabled = {nic.switch for nic in survey.nics}
    cabled |= {end for trunk in survey.trunks for end in (trunk.switch, trunk.peer)}
    problems = {
        "is listed twice": {name for name, count in (hosts + host_slots).items() if count > 1},
        "must be in both hosts and nics": hosts.keys() ^ {nic.host for nic in survey.nics},
        "must be in switches and have a cable": cabled ^ survey.switches.keys(),
        "has a trunk to itself": {
            trunk.switch for trunk in survey.trunks if trunk.switch == trunk.peer
        },
        "must be below slots, and in nics": {
            f"slot {slot}" for slot in {nic.slot for nic in survey.nics} ^ {*range(survey.slots)}
        },
    }
    for problem, names in problems.items():
        if names:
            raise InputError(f"In the survey, {min(names)} {problem}. Correct it.")
    graph = SwitchGraph.of(survey.nics, survey.trunks)
    if unreachable := cabled - graph.tiers.keys():
        raise InputError(
            f"In the survey, no cables lead from a host to {min(unreachable)}. Remove it."
        )
    for trunk in survey.trunks:
        if graph.tiers[trunk.switch] > graph.tiers[trunk.peer]:
            raise InputError(
                f"In the survey, a trunk's peer {trunk.peer} is in a lower tier than its switch "
                f"{trunk.switch}. Swap them."
            )
