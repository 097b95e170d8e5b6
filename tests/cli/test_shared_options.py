"""An option means the same in every command that has it, and every option has an effect."""

import json
from collections import defaultdict
from typing import Any, Literal, get_args, get_origin, get_type_hints

import pytest
import railsim as rs
import typer
from answers import railsim
from fabric_dumps import Dump
from railsim._base import choices
from railsim.cli import app
from railsim.cli.clusters import ClusterOptions

COMMANDS = typer.main.get_command(app).commands
OPTIONS = {
    name: {flag: option for option in command.params for flag in option.opts if flag[0] == "-"}
    for name, command in COMMANDS.items()
}
# In these commands the flag names another idea than it does elsewhere.
OTHER_MEANINGS = {
    "serve": ["--precision", "--software", "--dispatch"],
    "synthesize": ["--method"],
    "explain": ["--ranks", "--hosts", "--nics"],
}
ROUTED = ["compare", "collective", "plan", "serve", "replay", "tenants", "advise", "wiring"]
COMMANDS_WITH = {
    "--json": COMMANDS,
    "--csv": COMMANDS,
    "--routing": ROUTED,
    "--seed": [*ROUTED, "failures", "synthesize"],
    "--tolerance": ["compare", "collective", "plan", "replay"],
    "--prices": ["compare", "cost", "serve", "tenants", "advise", "reproduce"],
    "--seq-len": ["compare", "plan", "failures", "advise"],
    "--perfetto": ["collective", "replay"],
    **dict.fromkeys(
        ["--domain", "--domain-size", "--technology", "--queue-pairs"],
        set(COMMANDS) - {"reproduce", "notebooks"},
    ),
}
SMALL_TREE = "--gpus 32 --radix 8 --network fat-tree"
PLAN = f"plan {SMALL_TREE} --model llama3-8b --batch 32 --top 1 --tp 1 --pp 1 --cp 1 --zero 1"


def rows(line, *more):
    return json.loads(railsim(line, *more, "--json").stdout)


@pytest.mark.parametrize("flag", COMMANDS_WITH)
def test_every_command_that_can_use_an_option_has_it(flag):
    assert {name for name in COMMANDS if flag in OPTIONS[name]} == set(COMMANDS_WITH[flag])


def value_type(annotation):
    """The type of one value of an option, whether or not it is optional or repeated."""
    if annotation is Any or get_origin(annotation) is Literal:
        return "choice"
    return value_type(get_args(annotation)[0]) if get_args(annotation) else annotation


def test_a_shared_flag_has_the_same_type_and_help_everywhere():
    by_flag = defaultdict(list)
    types = defaultdict(set)
    for command in app.registered_commands:
        name = command.name or command.callback.__name__
        hints = get_type_hints(command.callback)
        options = OPTIONS[name]
        for flag in options.keys() - OTHER_MEANINGS.get(name, []):
            by_flag[flag].append(options[flag])
            types[flag].add(value_type(hints[options[flag].name]))
    for flag, options in by_flag.items():
        assert len({option.opts[0] for option in options}) == len(types[flag]) == 1, flag
        # A command may add a sentence to the help, or more names to a list of choices.
        shortest = min((option.help for option in options), key=len)
        assert all(option.help.startswith(shortest.split(". ")[0][:-1]) for option in options), flag


def test_every_command_and_option_has_help_in_whole_sentences():
    for command in COMMANDS.values():
        for described in (command, *command.params):
            assert described.help[0].isupper() and described.help.endswith("."), described.name


def test_every_released_flag_is_still_in_the_help(shared):
    helps = {name: railsim(f"{name} --help").stdout for name in COMMANDS}
    for path in (shared / "released").glob("*/surface.json"):
        parts = json.loads(path.read_text())["parts"]
        for name, text in helps.items():
            assert [flag for flag in parts.get(f"railsim {name}", []) if flag not in text] == []


@pytest.mark.parametrize(
    ("command", "flag", "names"),
    [
        ("plan", "--routing", choices.RoutingName),
        ("collective", "--algorithm", choices.AlgorithmName),
        ("advise", "--technology", choices.TechnologyName),
        ("failures", "--policy", choices.SparePolicy),
        ("reproduce", "--paper", choices.PaperName),
    ],
)
def test_a_string_option_lists_its_choices_and_suggests_the_nearest(command, flag, names):
    assert ", ".join(get_args(names)) in OPTIONS[command][flag].help
    first = get_args(names)[0]
    with pytest.raises(rs.InputError, match=f"{flag}=.* Did you mean '{first}'"):
        railsim(command, flag, f"{first}x")


def test_letter_case_and_dashes_do_not_matter():
    loose = rows("collective All-Reduce --gpus 16 --network FAT_TREE --routing ECMP")
    assert loose == rows("collective all_reduce --gpus 16 --network fat-tree --routing ecmp")


@pytest.mark.parametrize("line", ["plan --top 0", "advise --top 0", "compare --draws 101"])
def test_a_count_out_of_range_is_an_input_error(line):
    with pytest.raises(rs.InputError, match=line.split()[1]):
        railsim(line)


def test_plan_passes_on_its_seed_and_its_tolerance():
    cluster = rs.fat_tree("dgx-h100", gpus=32, radix=8)
    fixed = {"global_batch": 32, "top": 1, "tp": 1, "pp": 1, "cp": 1, "zero": 1}
    [row] = rows(f"{PLAN} --routing ecmp --seed 2 --tolerance 0")
    best = rs.best_plans(cluster, "llama3-8b", routing="ecmp", seed=2, tolerance=0, **fixed)
    assert row["time"] == best["time"][0] != rows(f"{PLAN} --routing ecmp")[0]["time"]
    with pytest.raises(rs.InputError, match="tolerance"):
        railsim(f"{PLAN} --tolerance -1")


@pytest.mark.parametrize("seed", [1, 2])
def test_the_seed_draws_the_faults(seed):
    line = "collective all_to_all --gpus 128 --radix 16 --faults 0.1"
    cluster = rs.rail_only("dgx-h100", gpus=128, radix=16).fail(share=0.1, seed=seed)
    [row] = rows(line, "--seed", seed)
    assert row["time"] == rs.collective(cluster, "all_to_all", "1GiB").time != rows(line)[0]["time"]


def test_a_cluster_takes_the_speed_of_its_nics():
    line = "collective all_to_all --gpus 16 --ideal"
    assert rows(line, "--nic-bandwidth", "200Gb/s")[0]["time"] == 2 * rows(line)[0]["time"]
    with pytest.raises(rs.InputError, match="--nic-bandwidth"):
        ClusterOptions(files=["deepseek"], nic_bandwidth="200Gb/s").as_wired()


def test_map_takes_sizes_and_changes_to_the_domain():
    domain = rs.domain("dgx-h100", size=4, nic_bandwidth="200Gb/s")
    listed = rows("map --domain dgx-h100 --gpus 512 --domain-size 4 --nic-bandwidth 200Gb/s")
    assert listed == rs.rail_only_map(domain, gpus=[512]).to_dicts()


def test_advise_takes_the_size_of_a_domain():
    line = "advise --model llama3-8b --gpus 20 --batch 20 --network fat-tree --radix 64 --planes 1"
    line += " --oversubscription 1 --technology infiniband --domain-size 4"
    assert rows(line, "--domain", "dgx-h100")[0]["gpus"] == 20
    with pytest.raises(rs.InputError, match="needs --domain"):
        railsim(line)


def test_wiring_takes_a_technology_a_routing_and_a_seed(tmp_path):
    dump = Dump.of(rs.fat_tree("dgx-h100", gpus=64, radix=16))
    dump.unplug("leaf0")
    path = dump.saved(tmp_path)
    hashed = "--technology roce"
    ways = [
        "",
        hashed,
        f"{hashed} --seed 1",
        f"{hashed} --queue-pairs 8",
        "--routing ecmp --seed 2",
    ]
    times = [rows(f"wiring --op all_reduce {way}", path)[0]["time"] for way in ways]
    sprayed, *hashed_times, routed = times
    assert len({sprayed, *hashed_times}) == 4 and routed > sprayed


def test_explain_takes_the_technology_of_a_cluster(tmp_path):
    path = rs.fat_tree("dgx-h100", gpus=32, radix=8).to_toml(tmp_path / "cluster.toml")
    (log := tmp_path / "run.log").write_text(
        "1073741824 268435456 float sum -1 9000 119.30 231.15 0 9000 119.30 231.15 0\n"
    )
    line = f"explain {log} --op all_reduce --ranks 32"
    [sprayed] = rows(line, "--cluster", path)
    [hashed] = rows(line, "--cluster", path, "--technology", "roce")
    [spread] = rows(line, "--cluster", path, "--technology", "roce", "--queue-pairs", 64)
    assert hashed["predicted_time"] > max(sprayed["predicted_time"], spread["predicted_time"])
    with pytest.raises(rs.InputError, match="change a --cluster"):
        railsim(line, "--technology", "roce")


def test_compare_prints_a_problem_first_and_a_note_of_several_clusters_once():
    printed = railsim("compare --domain gaudi3 --gpus 16 --relay none").stdout
    assert printed.count("No measurement backs gaudi3") == 1
    assert printed.index("There is no route") < printed.index("No measurement backs")


def test_notebooks_lists_its_files_for_programs(tmp_path):
    assert {row["action"] for row in rows("notebooks", tmp_path)} == {"wrote"}
    assert {row["action"] for row in rows("notebooks", tmp_path)} == {"kept"}


@pytest.mark.parametrize(
    ("line", "answer"),
    [("cost", "The network of rail-only costs"), ("failures", "If one part fails")],
)
def test_the_answer_comes_first_and_a_shared_note_comes_once(line, answer):
    lines = railsim(f"{line} --domain gaudi3 --gpus 16").stdout.splitlines()
    sentences = [text for text in lines if text.endswith(".")]
    assert lines[0].startswith(answer) and len(set(sentences)) == len(sentences) > 0
