"""What a log states outranks what its rate suggests."""

import polars as pl
import pytest
import railsim as rs
from answers import fitting
from nccl_logs import FOOTER, HEADER, banner, devices, info, log, row, rows, saved
from railsim.cli import app
from typer.testing import CliRunner

IB = "NET/IB : Using " + " ".join(f"[{n}]mlx5_{n}:1/IB" for n in range(8)) + " [RO]; OOB eth0"
CHANNEL = "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0"
TWO_NICS = rs.domain("dgx-a100", nics=2)
A100, GB200 = "NVIDIA A100-SXM4-80GB", "NVIDIA GB200"


@pytest.fixture
def judge(tmp_path):
    return lambda *runs, on=None, **given: rs.explain(on, saved(tmp_path / "a.log", *runs), **given)


@pytest.fixture
def command(tmp_path):
    def run(lines, *options):
        return CliRunner().invoke(app, ["explain", str(saved(tmp_path / "a.log", lines)), *options])

    return run


@pytest.mark.parametrize(
    ("name", "domain", "statuses", "words"),
    [
        ("ring_at_line_rate.log", TWO_NICS, "healthy", "NCCL_ALGO set by environment to RING"),
        ("hosts_ran_apart.log", "h800", "unjoined", "rank 0 is on two hosts"),
        ("pcie4.log", None, "slow", "one of the simulated causes gives this rate: PCIe"),
        ("gb200_three_racks.log", None, "slow", "separate NVLink domains"),
        ("wrong_values.log", None, "corrupt", "line 14"),
        ("other_gpu.log", "dgx-a100", "mismatched", "50% of the predicted"),
        ("cputime.log", None, "healthy", "450 GB/s"),
        ("results.json", "dgx-h100", "healthy", "all_reduce on 16 ranks"),
        ("per_iteration_no_header.log", "dgx-h100", "slow", "all_to_all on 16 ranks"),
        ("split_or.log", None, "healthy", "send_recv on 2 ranks, 1 ×"),
        ("crashed.log", None, "crashed crashed", "remote process exited"),
        ("five_runs.log", None, "healthy healthy healthy healthy slow", "rules out every"),
    ],
)
def test_the_reference_logs_get_their_verdicts(shared, name, domain, statuses, words):
    found = rs.explain(domain, shared / "data/logs/verdicts" / name)
    assert [run.status for run in found.runs] == statuses.split() and words in repr(found)


@pytest.mark.parametrize(
    ("old", "new"),
    [("  0  ", "  12  "), ("  0  ", "  1.04858e+06  "), (": 0 OK", ": 2 FAILED")],
)
def test_wrong_values_outrank_a_healthy_rate(judge, old, new):
    lines = log("all_reduce", 8, 470e9)
    assert judge(lines).healthy
    [run] = judge([line if "Rank" in line else line.replace(old, new) for line in lines]).runs
    assert run.status == "corrupt" and new.strip() in run.verdict and "Healthy" not in run.verdict


def test_a_wrong_value_in_place_counts_and_a_rounding_error_does_not(judge):
    *lines, last = log("all_reduce", 8, 470e9)[:-2]
    assert judge([*lines, last[:-1] + "3"]).runs[0].status == "corrupt"
    assert judge([*lines, last[:-1] + "5e-07"]).healthy


@pytest.mark.parametrize("kept", [0, 3, 7])
@pytest.mark.parametrize(
    "error",
    [
        "node1: Test NCCL failure common.cu:958 'unhandled system error'",
        "node1: Test CUDA failure common.cu:892 'out of memory'",
        "node1: Test timeout (30s) common.cu:270",
        "mpirun noticed that process rank 3 exited on signal 11 (Segmentation fault).",
        "srun: error: node1: task 8: Killed",
    ],
)
def test_a_crash_is_quoted_and_spoils_no_other_run(judge, error, kept):
    whole = log("all_reduce", 16, 470e9)
    crashed = [*whole[: whole.index(HEADER) + 1 + kept], error, "./all_reduce_perf(+0x1f)[0x55]"]
    first, second = judge(crashed, log("all_gather", 16, 350e9)).runs
    assert (first.status, second.status) == ("crashed", "healthy") and error in first.verdict


def test_a_run_that_ends_well_without_a_row_is_no_crash(judge):
    with pytest.raises(rs.InputError, match="no complete row"):
        judge([*banner("all_reduce"), *devices(8), HEADER, *FOOTER])


def test_a_run_that_hangs_and_its_rerun_are_two(judge):
    hung = [*banner("all_reduce"), *devices(16, hosts=["a", "b"]), HEADER]
    statuses = [run.status for run in judge(hung, log("all_reduce", 16, 470e9)).runs]
    assert statuses == ["crashed", "healthy"]


@pytest.mark.parametrize("lead", [1, 11, 12, 13])
def test_programs_that_never_joined_are_found_however_their_lines_mix(judge, lead):
    one, other = (log("all_reduce", 8, 470e9, hosts=[host]) for host in "ab")
    table = one.index(HEADER) + 1
    twice = [line for line in one[max(lead, table) :] for _ in "ab"]
    lines = [*one[:lead], *other[: max(lead, table)], *one[lead:table], *twice]
    found = judge(lines, ranks=16)
    assert {run.status for run in found.runs} == {"unjoined"} and "two hosts" in repr(found)
    assert judge(one, other).healthy


def test_whole_runs_that_add_up_to_the_ranks_asked_for_never_joined(judge):
    with pytest.raises(rs.InputError, match="MPI never joined"):
        judge(*(log("all_reduce", 8, 470e9, hosts=[host]) for host in "ab"), ranks=16)


def test_lines_after_a_table_belong_to_the_next_or_else_to_the_last(judge):
    table, sockets = [HEADER, *rows("all_reduce", 16), *FOOTER], [info("Using network Socket")]
    first, second = judge(table, sockets, table, on="dgx-h100").runs
    assert "Socket" not in first.verdict and "Socket" in second.verdict
    assert "Socket" in repr(judge(table, sockets, on="dgx-h100"))


def test_processes_built_without_mpi_are_each_rank_zero(judge):
    listed = [f"#  Rank 0 Group 0 Pid {pid} on a device 0 [0x1] NVIDIA H100" for pid in (1, 2)]
    [run] = judge([*listed, HEADER, *rows("all_reduce", 1)]).runs
    assert run.status == "unjoined" and "two processes on a" in run.verdict


@pytest.mark.parametrize(
    ("gpu", "ranks", "busbw", "domain"),
    [
        ("NVIDIA H20", 8, 460e9, "h20"),
        ("NVIDIA H200", 8, 470e9, "dgx-h200"),
        ("NVIDIA A800-SXM4-80GB", 8, 150e9, "a800"),
        ("NVIDIA A100-PCIE-40GB", 8, 20e9, "a100-pcie"),
        ("NVIDIA A100 80GB PCIe", 2, 200e9, "a100-pcie-bridged"),
        ("NVIDIA H100 NVL", 4, 45e9, "h100-pcie"),
        ("NVIDIA L40S", 4, 20e9, "l20-pcie"),
        ("AMD Instinct MI300X", 8, 320e9, "mi300x"),
    ],
)
def test_the_gpus_name_picks_the_domain(judge, gpu, ranks, busbw, domain):
    found = judge(log("all_reduce", ranks, busbw, gpu=gpu))
    assert found.healthy and found.runs[0].title.endswith(f"× {domain}")
    assert ("No measurement backs" in " ".join(found.notes)) == (domain != "dgx-h200")


@pytest.mark.parametrize("domain", ["a100-pcie", "a100-pcie-bridged"])
def test_one_pcie_server_is_never_blamed_on_a_network(judge, domain):
    found = judge(log("all_reduce", 8, 8e9, gpu="NVIDIA A100 80GB PCIe"), on=domain)
    assert "share PCIe links" in fitting(found)[0] and "NIC" not in repr(found)


def test_a_gpu_that_the_catalogue_lacks_needs_a_stand_in(judge):
    lines = log("all_reduce", 8, 220e9, gpu="Tesla V100-SXM2")
    with pytest.raises(rs.InputError, match=r"no Tesla V100.*--domain"):
        judge(lines)
    assert "lists Tesla V100-SXM2, and is judged as dgx-a100" in " ".join(
        judge(lines, on="dgx-a100").notes
    )


@pytest.mark.parametrize(
    ("line", "busbw", "cause"),
    [
        (info("Using network Socket"), 11e9, "TCP instead of RDMA"),
        ("export NCCL_IB_DISABLE=1", 3e9, "TCP instead of RDMA"),
        (info(CHANNEL), 150e9, "no GPUDirect"),
        (info(CHANNEL), 330e9, "no GPUDirect"),
        (info("NET/IB : Using [0]mlx5_0:1/IB [RO]"), 45e9, "one NIC a node in use"),
        (info("NCCL_IB_HCA set by environment to mlx5_0,mlx5_1"), 90e9, "too few NICs in use"),
        (info(IB.replace(" [7]mlx5_7:1/IB", "")), 180e9, "a NIC down"),
        (info("Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"), 30e9, "PCIe instead"),
        (info("NCCL_P2P_DISABLE set by environment to 1."), 30e9, "PCIe instead"),
    ],
)
def test_a_cause_that_the_log_states_is_the_only_one(judge, line, busbw, cause):
    found = judge(log("all_reduce", 16, busbw, line))
    assert [name[: len(cause)] for name in fitting(found)] == [cause]
    assert line in found.runs[0].verdict


def test_a_stated_cause_that_is_too_mild_leaves_room_for_others(judge):
    found = judge(log("all_reduce", 16, 3e9, info(CHANNEL)))
    assert fitting(found)[0] == "no GPUDirect" and "alone would not" in repr(found)


def test_transports_rule_causes_out(judge):
    lines = [info(IB), info(IB, "node1"), info(f"{CHANNEL}/GDRDMA")]
    for busbw, cause in [(3e9, "TCP instead of RDMA"), (45e9, "one NIC a node in use")]:
        assert cause in fitting(judge(log("all_reduce", 16, busbw)))
        assert cause not in fitting(judge(log("all_reduce", 16, busbw, *lines)))
    found = fitting(judge(log("all_reduce", 16, 180e9, *lines)))
    assert not {"no GPUDirect", "a NIC down"} & set(found) and "PCIe path" in " ".join(found)


def test_a_cause_that_cannot_change_the_rate_is_not_offered(judge):
    assert judge(log("all_reduce", 8, 470e9, info("Using network Socket"))).healthy
    assert "TCP" not in repr(judge(log("all_reduce", 8, 4e9, info("Using network Socket"))))
    causes = judge(log("all_reduce", 2, 33e9, per_host=1)).causes["cause"].to_list()
    assert "no GPUDirect" in causes and not [name for name in causes if "domain" in name]


def test_any_algorithm_that_nccl_has_is_healthy_and_is_named(judge):
    [run] = judge(log("all_reduce", 16, 48e9, gpu=A100), on=TWO_NICS).runs
    assert run.status == "healthy" and "that a ring gives" in run.verdict


def test_a_far_slower_algorithm_must_match_at_every_large_size():
    cluster, sizes = rs.rail_optimized("dgx-h100", gpus=512), [2**25, 2**26, 2**27]
    ring = [rs.collective(cluster, "all_reduce", size, algorithm="ring").time for size in sizes]
    for times, healthy in [(ring, True), ([ring[1] / 2, ring[1], ring[1] * 2], False)]:
        table = pl.DataFrame({"op": "all_reduce", "ranks": 512, "size": sizes, "time": times})
        assert rs.explain("dgx-h100", table).healthy == healthy


def test_small_sizes_are_no_stall_on_bare_links(judge):
    table = rows("all_gather", 8, lambda size: 3e-5 + size / 450e9, [2**n for n in range(8, 33, 4)])
    assert judge(table, on=rs.rail_only("dgx-h100", gpus=8).ideal()).healthy


@pytest.mark.parametrize(
    ("setting", "busbw", "healthy"),
    [
        ("NCCL_ALGO=Tree", 48e9, False),
        ("NCCL_ALGO=^Ring", 48e9, False),
        ("NCCL_ALGO=ring;allreduce:tree", 48e9, False),
        ("NCCL_ALGO=tree;allreduce:ring", 38e9, True),
        ("NCCL_ALGO=broadcast:ring", 38e9, False),
        ("NCCL_PROTO=LL", 3e9, True),
        ("NCCL_PROTO=^LL", 3e9, False),
    ],
)
def test_settings_narrow_what_counts_as_healthy(judge, setting, busbw, healthy):
    lines = [f"mpirun -x {setting} all_reduce_perf", *log("all_reduce", 16, busbw, gpu=A100)]
    assert judge(lines, on=TWO_NICS).healthy == healthy


def test_a_setting_holds_for_its_own_run_unless_it_is_exported(judge):
    run = log("all_reduce", 16, 38e9, gpu=A100)
    for line, expected in [
        ("NCCL_ALGO=Ring ./all_reduce_perf", ["slow", "healthy", "slow"]),
        ("export NCCL_ALGO=Ring", ["slow", "healthy", "healthy"]),
    ]:
        assert [one.status for one in judge(run, [line], run, run, on=TWO_NICS).runs] == expected


@pytest.mark.parametrize("size", [2**22, 2**26, 2**32])
def test_a_stall_at_any_size_is_reported(size):
    cluster, sizes = rs.rail_optimized("dgx-h100", gpus=16), [2**n for n in range(10, 33, 2)]
    times = [rs.collective(cluster, "all_reduce", n).time * (8 if n == size else 1) for n in sizes]
    table = pl.DataFrame({"size": sizes, "time": times})
    [run] = rs.explain("dgx-h100", table, op="all_reduce", ranks=16).runs
    assert run.status == "stalled" and run.verdict.count(" took ") == 1


def test_only_runs_of_other_calls_on_the_same_hosts_rule_causes_out(judge):
    slow, fast = log("send_recv", 16, 15e9), log("all_gather", 16, 350e9)
    assert "no GPUDirect" in fitting(judge(slow))
    assert "no GPUDirect" not in fitting(judge(fast, slow))
    assert "no GPUDirect" in fitting(judge(log("all_gather", 16, 350e9, hosts="ab"), slow))
    assert "no GPUDirect" in fitting(judge(slow, log("send_recv", 16, 45e9)))


def test_hosts_of_a_rack_that_do_not_share_nvlink(judge, command):
    lines = log("all_reduce", 24, 185e9, per_host=4, gpu=GB200)
    assert "separate NVLink domains" in fitting(judge(lines))[0]
    assert command(lines, "--domain-size", "4", "--check").exit_code == 0
    told = info("comm 0x1 rank 0 nRanks 24 nNodes 6 localRanks 4 localRank 0 MNNVL 0")
    assert told in repr(judge(log("all_reduce", 24, 185e9, told, per_host=4, gpu=GB200)))


def test_a_run_that_only_sharp_could_give_needs_the_log_to_ask_for_it(judge):
    sharp = log("all_reduce", 64, 340e9, gpu=A100)
    assert judge(sharp).runs[0].status == "impossible"
    assert judge(["export NCCL_COLLNET_ENABLE=1"], sharp).healthy


@pytest.mark.parametrize(
    "options",
    [["--op", "all_gather"], ["--ranks", "8"], ["--hosts", "4"], ["--domain", "dgx-a100"]],
)
def test_an_option_that_contradicts_the_log_is_an_error(command, options):
    error = command(log("all_reduce", 16, 470e9), *options).exception
    assert isinstance(error, rs.InputError)
    assert options[0] in str(error) and "contradicts" in str(error)


def test_an_option_must_fit_the_figures_where_they_leave_a_choice(judge):
    table = [row("all_reduce", 1024, 2**34, 0.1)]
    assert judge(table, on="dgx-h100", ranks=1024).healthy
    with pytest.raises(rs.InputError, match="contradicts"):
        judge(table, on="dgx-h100", ranks=64)


def test_check_turns_any_other_verdict_into_an_exit_code(command):
    crashed = [*banner("all_reduce"), "a: Test CUDA failure common.cu:1 'no device'", *FOOTER]
    logs = log("all_reduce", 16, 470e9), log("all_reduce", 16, 47e9), crashed
    assert [command(lines).exit_code for lines in logs] == [0, 0, 2]
    assert [command(lines, "--check", "--json").exit_code for lines in logs] == [0, 1, 2]


def test_a_quoted_line_cannot_command_the_terminal(command):
    output = command([*banner("reduce"), "a: Test NCCL failure \x1b]0;x\x07 [bold]:smile:"]).output
    assert "[bold]:smile:" in output and "\x1b" not in output and "\x07" not in output
