"""How long a trace of a million events takes to load and to play, and how much memory.

python benchmarks/traces.py
"""

import io
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import railsim as rs
from google.protobuf import proto
from railsim.formats.traces import chakra
from timing import in_a_fresh_process, peak_bytes

EVENTS = 1_000_000
GPUS = 64
KERNEL = "void cutlass::Kernel<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_256x128_32x3_tn>()"


def size_of(number: int) -> int:
    """Returns the size of a collective, which is one of a thousand sizes."""
    return 4096 * (1 + number * 7919 % 1000)


def profiler_events(every: int, launched: bool) -> Iterator[dict[str, Any]]:
    """Yields a kernel every 20 µs, of which one in `every` is an all-reduce."""
    for number in count():
        event: dict[str, Any] = {"ph": "X", "pid": 0, "ts": 20 * number, "dur": 5}
        args: dict[str, Any] = {"correlation": number, "External id": number}
        if launched:
            yield event | {
                "cat": "cuda_runtime",
                "name": "cudaLaunchKernel",
                "tid": 1,
                "args": args,
            }
        event |= {"cat": "kernel", "name": KERNEL, "tid": 7, "ts": 20 * number + 8, "dur": 15}
        if number % every == 0:
            event |= {"name": "ncclDevKernel_AllReduce_Sum_f32_RING_LL", "tid": 20}
            args |= {
                "In msg nelems": size_of(number // every),
                "dtype": "Float",
                "Group size": GPUS,
            }
        yield event | {"args": args | {"grid": [128, 2, 1], "block": [256, 1, 1]}}


def write_profile(path: Path, every: int, launched: bool) -> None:
    events = islice(profiler_events(every, launched), EVENTS)
    with path.open("w") as file:
        file.write(f'{{"distributedInfo": {{"rank": 0, "world_size": {GPUS}}}, "traceEvents": [')
        file.write(json.dumps(next(events)))
        file.writelines(f",{json.dumps(event)}" for event in events)
        file.write("]}")


def write_chakra(path: Path, every: int) -> None:
    compute = {
        "type": chakra.COMP,
        "duration_micros": 15,
        "attr": chakra.encode_attributes(stream=7),
    }

    def node(number: int) -> Any:
        fields = compute
        if number % every == 0:
            facts = chakra.encode_attributes(comm_type=0, comm_size=4 * size_of(number // every))
            fields = {"type": chakra.COMM_COLL, "attr": facts}
        return chakra.Node(
            id=number, name=KERNEL, data_deps=[number - 1] if number else [], **fields
        )

    write_nodes(path, map(node, range(EVENTS)))


def write_ring(folder: Path, ranks: int) -> None:
    """Writes a Chakra trace of a ring, in which two nodes in three are a send or a receive."""
    folder.mkdir()
    for rank in range(ranks):
        peers = [{"comm_dst": (rank + 1) % ranks}, {"comm_src": (rank - 1) % ranks}, {}]
        kinds = [chakra.COMM_SEND, chakra.COMM_RECV, chakra.COMP]
        nodes = (
            chakra.Node(
                id=number,
                type=kinds[number % 3],
                data_deps=[number - 1] if number else [],
                attr=chakra.encode_attributes(
                    comm_size=2**20, comm_tag=number // 3, **peers[number % 3]
                ),
            )
            for number in range(EVENTS // ranks // 3 * 3)
        )
        write_nodes(folder / f"ring.{rank}.et", nodes)


def write_nodes(path: Path, nodes: Iterable[Any]) -> None:
    out = io.BytesIO()
    for message in chain([chakra.GlobalMetadata(version="0.0.4")], nodes):
        proto.serialize_length_prefixed(message, out)
    path.write_bytes(out.getvalue())


def measured(path: Path) -> str:
    start = time.process_time()
    trace = rs.read_trace(path, dp=None if path.is_dir() else GPUS)
    loaded = time.process_time()
    rs.simulate(rs.rail_only("dgx-h100", gpus=GPUS), trace)
    playing = time.process_time() - loaded
    size = sum(file.stat().st_size for file in path.parent.rglob("*.*"))
    sizes = f"{size / 1e6:4.0f} MB {len(trace):10,} ops"
    return f"{sizes} {loaded - start:5.1f} s {playing:5.1f} s {peak_bytes() / 1e9:5.2f} GB"


def main() -> None:
    print(f"{EVENTS:,} events on {GPUS} GPUs: CPU seconds to load and to play, and peak memory")
    cases: dict[str, Any] = {
        "profiler, 5,000 collectives": ("a.json", write_profile, 100, True),
        "profiler, 50,000 collectives": ("a.json", write_profile, 10, True),
        "profiler, kernels alone": ("a.json", write_profile, 100, False),
        "Chakra, 10,000 collectives": ("a.0.et", write_chakra, 100),
        "Chakra, 333,000 sends": ("ring", write_ring, GPUS),
    }
    for name, (file, write, *options) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / file, *options)
            print(f"{name:30} {in_a_fresh_process(partial(measured, path))}", flush=True)


if __name__ == "__main__":
    main()
