"""A survey as a table of a cluster's TOML file."""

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
Row = TypeVar("Row")


class _SwitchRow(NamedTuple):
    name: str
    radix: int


def survey_table(survey: Survey) -> dict[str, Any]:
    switches = [_SwitchRow(*pair) for pair in survey.switches.items()]
    rows: dict[str, Any] = {"hosts": survey.hosts, "switches": switches}
    rows |= {"nics": survey.nics, "trunks": survey.trunks}
    table = {"version": SURVEY_VERSION, "slots": survey.slots, "notes": list(survey.notes)}
    return table | {key: [one._asdict() for one in own] for key, own in rows.items()}


def survey_of(table: object) -> Survey:
    version = table.get("version") if isinstance(table, dict) else None
    if version not in (None, SURVEY_VERSION):
        raise InputError(
            f"The survey has {shown('version', version)}, and this railsim reads version "
            f"{SURVEY_VERSION}. Upgrade railsim."
        )
    given = with_known_keys("survey", table, _KEYS)
    survey = Survey(
        hosts=_rows(SurveyedHost, "hosts", given),
        slots=whole_number("slots", given.get("slots"), most=_MAX_SLOTS),
        switches=dict(_rows(_SwitchRow, "switches", given)),
        nics=_rows(NicCable, "nics", given),
        trunks=_rows(Trunk, "trunks", given),
        notes=tuple(string("note", one) for one in as_list(given.get("notes", []))),
    )
    _check(survey)
    return survey


def _rows(kind: type[Row], key: str, given: dict[str, Any]) -> tuple[Row, ...]:
    types, rows = get_type_hints(kind), []
    for number, entry in enumerate(as_list(given.get(key, []))):
        with errors_located_at(f"survey.{key}, row {number}"):
            is_as_saved = isinstance(entry, dict) and entry.keys() == types.keys()
            cells = entry if is_as_saved else with_known_keys(key, entry, types)
            rows.append(kind(*(_cell(name, cells.get(name), one) for name, one in types.items())))
    return tuple(rows)


def _cell(name: str, value: object, kind: type) -> object:
    if kind is str:
        return string(name, value)
    return (
        whole_number(name, value, least=0, most=MAX_RADIX)
        if kind is int
        else parse_bandwidth(name, value)
    )


def _check(survey: Survey) -> None:
    """Refuses what an edit may have broken."""
    if len(survey.hosts) * survey.slots > 2 * MAX_SURVEYED_GPUS:
        raise InputError(f"A survey has at most {2 * MAX_SURVEYED_GPUS:,} compute ports.")
    hosts = Counter(one.name for one in survey.hosts)
    seats = Counter(f"{one.host} slot {one.slot}" for one in survey.nics)
    cabled = {one.switch for one in survey.nics}
    cabled |= {end for one in survey.trunks for end in (one.switch, one.peer)}
    problems = {
        "is listed twice": {name for name, count in (hosts + seats).items() if count > 1},
        "must be in both hosts and nics": hosts.keys() ^ {one.host for one in survey.nics},
        "must be in switches and have a cable": cabled ^ survey.switches.keys(),
        "has a trunk to itself": {one.switch for one in survey.trunks if one.switch == one.peer},
        "must be below slots, and in nics": {
            f"slot {slot}" for slot in {one.slot for one in survey.nics} ^ {*range(survey.slots)}
        },
    }
    for problem, names in problems.items():
        if names:
            raise InputError(f"In the survey, {min(names)} {problem}. Correct it.")
    graph = SwitchGraph.of(survey.nics, survey.trunks)
    if adrift := cabled - graph.tiers.keys():
        raise InputError(f"In the survey, no cables lead from a host to {min(adrift)}. Remove it.")
    for one in survey.trunks:
        if graph.tiers[one.switch] > graph.tiers[one.peer]:
            raise InputError(
                f"In the survey, {one.peer} is below its switch {one.switch}. Swap them."
            )
