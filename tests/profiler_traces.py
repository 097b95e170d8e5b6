"""A toy of CUDA's hosts and streams, which records a program as PyTorch's profiler would.

It shares no code with the reader, so it can say what the program takes on another network.
The events of a call and their args follow PyTorch's ProcessGroupNCCL.cpp and `saveNcclMeta`, and
Kineto's output_json.cpp.
"""

import json
from contextlib import contextmanager
from itertools import count

COMPUTE, NCCL = 7, 20
LAUNCH = 4.0
"""The microseconds of a call of the runtime, after which its kernel may start."""
# Kineto copies a call's record to its kernel, apart from this.
ONLY_ON_THE_HOST = "Rank"


def listed(numbers):
    """As PyTorch writes a list, which it cuts to 30 entries."""
    shown = numbers if len(numbers) <= 30 else [*numbers[:29], "...", numbers[-1]]
    return f"[{', '.join(map(str, shown))}]"


class Profiler:
    """All ranks run one program. `timed(name, size)` gives a collective's microseconds.

    An `old` PyTorch records only shapes. One with no `global_peers`, such as 2.3, records groups
    but neither `Src Rank` nor `Dst Rank`.
    """

    def __init__(
        self,
        world,
        timed=lambda name, size: 1000.0,
        *,
        sync_events=False,
        old=False,
        global_peers=True,
        gpu=None,
    ):
        self.global_peers, self.gpu, self.groups = global_peers, gpu, {}
        self.ranks, self.timed, self.sync_events, self.old = range(world), timed, sync_events, old
        self.events = [[] for _ in self.ranks]
        self.host = [0.0] * world
        self.free = [{COMPUTE: 0.0, NCCL: 0.0} for _ in self.ranks]
        self.began, self.ids, self.steps = [0.0] * world, count(1), count(1)

    @property
    def time(self):
        return max(self.host) * 1e-6

    def compute(self, micros, ranks=None, name="gemm"):
        for rank in ranks or self.ranks:
            launch = self._call(rank, "cudaLaunchKernel")
            start = max(self.host[rank], self.free[rank][COMPUTE])
            self._kernel(rank, name, COMPUTE, start, start + micros, correlation=launch)

    def work(self, micros):
        self.host = [moment + micros for moment in self.host]

    @contextmanager
    def operator(self, name, shapes, kinds):
        """An operator of the host's, around the launches inside the block."""
        began = [*self.host]
        yield
        for rank in self.ranks:
            inputs = {"Input Dims": shapes, "Input type": kinds}
            self._event(rank, "cpu_op", name, began[rank], self.host[rank], **inputs)
        self.work(1)

    def collective(
        self, name, floats, ranks=None, group="0", label="default_pg", *, batch=0, **more
    ):
        """`floats` is what each rank puts in. It runs beside the compute that follows it.

        A `batch` is so many such calls, which share a kernel.
        """
        ranks = list(ranks or self.ranks)
        record = self._record(name, floats, ranks, group, label) | more
        calls = {rank: [(record | {"Rank": ranks.index(rank)}, name)] for rank in ranks}
        calls = {rank: own * (batch or 1) for rank, own in calls.items()}
        self._together(name, floats and floats * (batch or 1), calls, bool(batch))

    def send(self, src, dst, floats, ranks=None, group="0", label="default_pg"):
        self._sends([(src, dst)], floats, list(ranks or self.ranks), group, label, False)

    def batch_isend_irecv(self, pairs, floats, ranks=None, group="0", label="default_pg"):
        self._sends(pairs, floats, list(ranks or self.ranks), group, label, True)

    def wait(self, ranks=None):
        """Compute from here on waits for the collectives so far."""
        for rank in ranks or self.ranks:
            self._wait(rank, COMPUTE, NCCL)

    def synchronize(self):
        for rank in self.ranks:
            blocked = max(*self.free[rank].values(), self.host[rank]) - self.host[rank]
            self._call(rank, "cudaDeviceSynchronize", blocked + LAUNCH)

    def step(self, synchronize=True):
        if synchronize:
            self.synchronize()
        name = f"ProfilerStep#{next(self.steps)}"
        for rank in self.ranks:
            for kind in ("user_annotation", "gpu_user_annotation"):
                self._event(rank, kind, name, self.began[rank], self.host[rank])
        self.began = [*self.host]
        return self

    def start_recording(self):
        """Forgets the host's events so far. Kernels that have yet to end stay in the trace."""
        for rank, events in enumerate(self.events):
            events[:] = [
                event
                for event in events
                if event["cat"] == "kernel" and event["ts"] + event["dur"] > self.host[rank]
            ]

    def trace(self, rank=0):
        """Each host has a clock of its own."""
        events = [event | {"ts": event["ts"] + 1e6 * (1 + rank)} for event in self.events[rank]]
        job = {"backend": "nccl", "rank": rank, "world_size": len(self.ranks)}
        if not self.old:
            job["pg_config"] = [
                {"pg_name": name, "pg_desc": label, "pg_size": len(ranks), "ranks": ranks}
                for name, (label, ranks) in self.groups.items()
                if rank in ranks
            ]
        devices = {"deviceProperties": [{"id": 0, "name": self.gpu}]} if self.gpu else {}
        return {"schemaVersion": 1, **devices, "distributedInfo": job, "traceEvents": events}

    def write(self, folder, ranks=None):
        folder.mkdir(exist_ok=True)
        for rank in ranks or self.ranks:
            (folder / f"rank{rank}.json").write_text(json.dumps(self.trace(rank)))
        return folder

    def _record(self, name, floats, ranks, group, label):
        self.groups[group] = (label, ranks)
        facts = {"Collective name": name, "In msg nelems": floats, "dtype": "Float"}
        facts |= {"Group size": len(ranks), "Process Group Name": group}
        return facts | {"Process Group Ranks": listed(ranks), "Process Group Description": label}

    def _sends(self, pairs, floats, ranks, group, label, is_batch):
        """`Rank` and the call's title have places in the group, and the others global ranks."""
        calls = {}
        for src, dst in pairs:
            ends = [("send", src, "->", dst, "Dst Rank"), ("recv", dst, "<-", src, "Src Rank")]
            for name, rank, arrow, peer, key in ends:
                record = self._record(name, floats, ranks, group, label)
                record |= {"Rank": ranks.index(peer)} | ({key: peer} if self.global_peers else {})
                title = f"{name} {ranks.index(rank)}{arrow}{ranks.index(peer)}"
                calls.setdefault(rank, []).append((record, title))
        self._together("send", floats, calls, is_batch)

    def _together(self, name, floats, calls, is_batch):
        """`calls` has the record and the title of each rank's calls."""
        starts, args = {}, {}
        for rank, own in calls.items():
            self._wait(rank, NCCL, COMPUTE)
            args[rank] = self._batch(rank, own) if is_batch else self._lone_call(rank, *own[0])
            starts[rank] = max(self.host[rank], self.free[rank][NCCL])
        end = max(starts.values()) + self.timed(name, 4 * (floats or 0))
        for rank in calls:
            self._kernel(rank, "ncclKernel_SendRecv_RING", NCCL, starts[rank], end, **args[rank])

    def _lone_call(self, rank, record, title):
        """The launch is inside the call, so the kernel gets its record."""
        began, launch = self.host[rank], self._call(rank, "cudaLaunchKernel")
        self._host_call(rank, began, record, title)
        copied = {} if self.old else {k: v for k, v in record.items() if k != ONLY_ON_THE_HOST}
        return {"correlation": launch} | copied

    def _batch(self, rank, calls):
        """The launch follows the calls, which have a title only in an old PyTorch."""
        for record, title in calls:
            began = self.host[rank]
            self.host[rank] += LAUNCH
            self._host_call(rank, began, record, title if self.old else None)
            self.host[rank] += 1
        began, launch = self.host[rank], self._call(rank, "cudaLaunchKernel")
        self._event(rank, "user_annotation", "nccl:coalesced", began, self.host[rank])
        return {"correlation": launch}

    def _host_call(self, rank, began, record, title):
        floats, now = record["In msg nelems"], self.host[rank]
        self._event(rank, "cpu_op", "record_param_comms", began, now, **{} if self.old else record)
        if title:
            shapes = {"Input Dims": [[floats]], "Input type": ["float"]} if floats else {}
            self._event(rank, "user_annotation", f"nccl:{title}", began, now, **shapes)

    def _wait(self, rank, stream, other):
        record, call = self._call(rank, "cudaEventRecord"), self._call(rank, "cudaStreamWaitEvent")
        self.free[rank][stream] = max(self.free[rank].values())
        if self.sync_events:
            args = {"correlation": call, "stream": stream, "wait_on_stream": other}
            args |= {"wait_on_cuda_event_record_corr_id": record}
            now = self.host[rank]
            self._event(rank, "cuda_sync", "Stream Wait Event", now, now, stream, **args)

    def _call(self, rank, name, micros=LAUNCH):
        start, number = self.host[rank], next(self.ids)
        self.host[rank] += micros
        self._event(rank, "cuda_runtime", name, start, start + micros, correlation=number)
        return number

    def _kernel(self, rank, name, stream, start, end, **args):
        self.free[rank][stream] = end
        self._event(rank, "kernel", name, start, end, stream, **args)

    def _event(self, rank, kind, name, start, end, on=None, /, **args):
        where = {"pid": 1000, "tid": 1000} if on is None else {"pid": 0, "tid": on}
        event = {"ph": "X", "cat": kind, "name": name, "ts": start, "dur": end - start}
        self.events[rank].append(event | where | {"args": args})
