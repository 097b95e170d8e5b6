"""Works out the process groups of one rank, and the peers of its sends and receives."""

import re

import numpy as np

from railsim._base.checks import shown, whole_number
from railsim._base.errors import InputError
from railsim.formats.traces.kineto import GroupInfo, JobInfo
from railsim.formats.traces.rank import TracedGroup
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import SEND
from railsim.traces.kineto.event_args import EventArgs, count_argument, ranks_by_buffers

_SEND_TITLE = re.compile(r"nccl:(?:send|recv) (?P<caller>\d{1,7}) ?(?:->|<-) ?(?P<peer>\d{1,7})")
# Megatron's names for the group in which it dispatches tokens. The newer name comes first.
_EXPERT_GROUP_LABELS = ("EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP", "EXPERT_MODEL_PARALLEL_GROUP")


class ProfiledGroups:
    """The groups of one rank, from the trace's `pg_config` and from the args of its calls."""

    def __init__(self, job: JobInfo, rank: int) -> None:
        self._rank = rank
        self._world_size = job.world_size
        listed = job.pg_config if isinstance(job.pg_config, list) else []
        self._configured = {str(group.pg_name): group for group in listed}
        self._groups: dict[tuple[object, ...], TracedGroup] = {}
        self.notes: dict[str, None] = {}

    def of_call(self, args: EventArgs, op: str) -> TracedGroup:
        """Returns the group that a call of torch.distributed ran on."""
        size = count_argument(args, "Group size") or ranks_by_buffers(args, op)
        texts = (
            "Process Group Name",
            "Process Group Ranks",
            "Process Group Description",
        )
        name, listed, label = (str(args.get(key, "")) for key in texts)
        if (key := (name, listed, size)) not in self._groups:
            self._groups[key] = self._checked_group(
                name, self._infer_members(name, listed, size), label
            )
        return self._groups[key]

    def of_experts(self) -> TracedGroup | None:
        """Returns the group that exchanges an MoE layer's tokens, if the trace names it."""
        by_label = {group.pg_desc: group for group in self._configured.values()}
        label = next((label for label in _EXPERT_GROUP_LABELS if label in by_label), None)
        ranks = self._members(by_label[label]) if label else None
        return self._checked_group("experts", ranks, label) if label and ranks else None

    def only_group(self) -> TracedGroup | None:
        """Returns the group to assume for a call that names none.

        That is possible only if all this rank's groups of two or more ranks have the same members.
        """
        listed = {tuple(self._members(group) or ()) for group in self._configured.values()}
        several = [ranks for ranks in listed if len(ranks) > 1 and self._rank in ranks]
        return self._checked_group("unnamed", [*several[0]], "") if len(several) == 1 else None

    def size(self, group: TracedGroup) -> int | None:
        return len(group.ranks) if group.ranks else self._world_size

    def peer(self, args: EventArgs, op: str, group: TracedGroup) -> int | None:
        """Returns the global rank at the other end of a send or a receive, if it is known.

        `Dst Rank` and `Src Rank` are global ranks. Older traces give only an index into the group.
        """
        members = group.ranks or range(self._world_size or MAX_GPUS)
        peer = count_argument(args, "Dst Rank" if op == SEND else "Src Rank")
        if peer is not None and "Process Group Ranks" in args and peer not in members:
            raise InputError(
                f"its peer, rank {peer}, is not in {shown('its group', members)}. Give the peer's "
                "global rank, as PyTorch does."
            )
        if peer is None:
            # The `Rank` of a send or a receive is the index of its peer.
            index = count_argument(args, "Rank")
            if title := _SEND_TITLE.match(args.get("call", "")):
                is_from_this_rank = int(title["caller"]) == members.index(self._rank)
                index = int(title["peer"]) if is_from_this_rank else None
            peer = members[index] if index is not None and index < len(members) else None
        return None if peer == self._rank else peer

    def _checked_group(self, name: str, ranks: list[int] | None, label: str) -> TracedGroup:
        if ranks and (self._rank not in ranks or len(set(ranks)) < len(ranks) or min(ranks) < 0):
            raise InputError(f"{shown('its group', ranks)} must hold rank {self._rank} once.")
        is_all = not ranks or (len(ranks) == self._world_size and ranks == [*range(len(ranks))])
        label = "" if label == "undefined" else label
        return TracedGroup(name, None if is_all else tuple(ranks or ()), label)

    def _members(self, group: GroupInfo | None) -> list[int] | None:
        """Returns the ranks that `pg_config` lists for a group, unless the list was cut short."""
        ranks = group.ranks if group else None
        if isinstance(ranks, str):
            return None if "..." in ranks else _numbers_in(ranks)
        return ranks

    def _infer_members(self, name: str, listed: str, size: int | None) -> list[int] | None:
        """Returns a group's ranks from the best evidence in the trace, or None for all ranks."""
        if members := self._members(self._configured.get(name)):
            return members
        if (ranks := _numbers_in(listed)) and "..." not in listed:
            return ranks
        if size is None:
            self.notes[
                "Collectives with no process group are taken to be over all ranks. PyTorch 2.3 "
                "and later record the groups."
            ] = None
        if size is None or size == self._world_size:
            return None
        whole_number("Group size", size, most=self._world_size or MAX_GPUS)
        if len(ranks) > 1:
            return _complete_rank_list(listed, size)
        known = (self._members(group) or [] for group in self._configured.values())
        fitting = {tuple(ranks) for ranks in known if len(ranks) == size and self._rank in ranks}
        if len(fitting) == 1:
            return [*fitting.pop()]
        self.notes[
            f"The members of a group of {size} are not recorded, and are taken to be consecutive "
            "ranks. PyTorch 2.3 and later record them."
        ] = None
        return [self._rank // size * size + index for index in range(size)]


def _numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,7}", text)]


def _complete_rank_list(listed: str, size: int) -> list[int]:
    """Completes a list of ranks that the profiler cut to 30 entries.

    The group must be a run of evenly spaced ranks, or several such runs that are evenly spaced.
    Newer versions of PyTorch keep the last rank after the dots, which checks the result.

    Example:
        >>> _complete_rank_list("[0, 1, 8, 9, 16, ..., 25]", 8)
        [0, 1, 8, 9, 16, 17, 24, 25]
    """
    head, tail = map(_numbers_in, listed.split("...", 1))
    steps = np.diff(head)
    if steps.size:
        breaks = np.flatnonzero(steps != steps[0])
        run_length = int(breaks[0]) + 1 if breaks.size else size
        run, index_in_run = np.divmod(np.arange(size), run_length)
        between_runs = head[run_length] - head[0] if breaks.size else 0
        ranks: list[int] = (head[0] + run * between_runs + index_in_run * steps[0]).tolist()
        if ranks[: len(head)] == head and ranks[size - len(tail) :] == tail:
            return ranks
    raise InputError(
        f"{shown('Process Group Ranks', listed)} is cut short, and its {size} ranks follow no "
        "pattern. Add the group to pg_config in the file's distributedInfo, with pg_name and ranks."
    )
