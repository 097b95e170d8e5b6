"""The process groups of one rank, and the peers of its sends."""

import re

import numpy as np

from railsim._base.checks import shown, whole_number
from railsim._base.errors import InputError
from railsim.formats.traces.kineto import GroupInfo, JobInfo
from railsim.formats.traces.rank import Group
from railsim.hardware.catalogue import MAX_GPUS
from railsim.schedules.goals import SEND
from railsim.traces.kineto.facts import Facts, count_in, ranks_by_buffers

_PLACES = re.compile(r"nccl:(?:send|recv) (\d{1,7}) ?(?:->|<-) ?(\d{1,7})")
# Megatron's names for the group in which it dispatches tokens, the newer first.
_OF_EXPERTS = ("EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP", "EXPERT_MODEL_PARALLEL_GROUP")


class ProcessGroups:
    def __init__(self, job: JobInfo, rank: int) -> None:
        self._rank, self._world = rank, job.world_size
        listed = job.pg_config if isinstance(job.pg_config, list) else []
        self._listed = {str(group.pg_name): group for group in listed}
        self._groups: dict[tuple[object, ...], Group] = {}
        self.notes: dict[str, None] = {}

    def of_call(self, facts: Facts, op: str) -> Group:
        size = count_in(facts, "Group size") or ranks_by_buffers(facts, op)
        texts = ("Process Group Name", "Process Group Ranks", "Process Group Description")
        name, listed, label = (str(facts.get(key, "")) for key in texts)
        if (key := (name, listed, size)) not in self._groups:
            self._groups[key] = self._checked(name, self._ranks(name, listed, size), label)
        return self._groups[key]

    def of_experts(self) -> Group | None:
        """The group that exchanges an MoE layer's tokens, if the trace names one."""
        by_label = {group.pg_desc: group for group in self._listed.values()}
        label = next((label for label in _OF_EXPERTS if label in by_label), None)
        ranks = self._members(by_label[label]) if label else None
        return self._checked("experts", ranks, label) if label and ranks else None

    def the_only_one(self) -> Group | None:
        """The group of a call that names none, if all groups of several ranks have the same."""
        listed = {tuple(self._members(group) or ()) for group in self._listed.values()}
        several = [ranks for ranks in listed if len(ranks) > 1 and self._rank in ranks]
        return self._checked("unnamed", [*several[0]], "") if len(several) == 1 else None

    def size(self, group: Group) -> int | None:
        return len(group.ranks) if group.ranks else self._world

    def peer(self, facts: Facts, op: str, group: Group) -> int | None:
        """`Dst Rank` and `Src Rank` are global ranks. Older traces have a place in the group."""
        members = group.ranks or range(self._world or MAX_GPUS)
        peer = count_in(facts, "Dst Rank" if op == SEND else "Src Rank")
        if peer is not None and "Process Group Ranks" in facts and peer not in members:
            raise InputError(
                f"its peer, rank {peer}, is not in {shown('its group', members)}. Give the peer's "
                "global rank, as PyTorch does."
            )
        if peer is None:
            # The `Rank` of a send or a receive is the place of its peer.
            place = count_in(facts, "Rank")
            if named := _PLACES.match(facts.get("call", "")):
                place = int(named[2]) if int(named[1]) == members.index(self._rank) else None
            peer = members[place] if place is not None and place < len(members) else None
        return None if peer == self._rank else peer

    def _checked(self, name: str, ranks: list[int] | None, label: str) -> Group:
        if ranks and (self._rank not in ranks or len(set(ranks)) < len(ranks) or min(ranks) < 0):
            raise InputError(f"{shown('its group', ranks)} must hold rank {self._rank} once.")
        is_all = not ranks or (len(ranks) == self._world and ranks == [*range(len(ranks))])
        label = "" if label == "undefined" else label
        return Group(name, None if is_all else tuple(ranks or ()), label)

    def _members(self, group: GroupInfo | None) -> list[int] | None:
        ranks = group.ranks if group else None
        if isinstance(ranks, str):
            return None if "..." in ranks else _numbers_in(ranks)
        return ranks

    def _ranks(self, name: str, listed: str, size: int | None) -> list[int] | None:
        if members := self._members(self._listed.get(name)):
            return members
        if (ranks := _numbers_in(listed)) and "..." not in listed:
            return ranks
        if size is None:
            self.notes[
                "Collectives with no process group are taken to be over all ranks. PyTorch 2.3 "
                "and later record the groups."
            ] = None
        if size is None or size == self._world:
            return None
        whole_number("Group size", size, most=self._world or MAX_GPUS)
        if len(ranks) > 1:
            return _continued(listed, size)
        known = (self._members(group) or [] for group in self._listed.values())
        if (
            len(alike := {tuple(one) for one in known if len(one) == size and self._rank in one})
            == 1
        ):
            return [*alike.pop()]
        self.notes[
            f"The members of a group of {size} are not recorded, and are taken to be consecutive "
            "ranks. PyTorch 2.3 and later record them."
        ] = None
        return [self._rank // size * size + place for place in range(size)]


def _numbers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,7}", text)]


def _continued(listed: str, size: int) -> list[int]:
    """The ranks of a list that the profiler cut to 30, as in [0, 1, 8, 9, 16, ..., 121].

    A group is a run of evenly spaced ranks, or several such runs that are evenly spaced. Newer
    versions of PyTorch keep the last rank, which checks the result.
    """
    head, tail = map(_numbers_in, listed.split("...", 1))
    steps = np.diff(head)
    if steps.size:
        breaks = np.flatnonzero(steps != steps[0])
        run = int(breaks[0]) + 1 if breaks.size else size
        outer, inner = np.divmod(np.arange(size), run)
        between_runs = head[run] - head[0] if breaks.size else 0
        ranks: list[int] = (head[0] + outer * between_runs + inner * steps[0]).tolist()
        if ranks[: len(head)] == head and ranks[size - len(tail) :] == tail:
            return ranks
    raise InputError(
        f"{shown('Process Group Ranks', listed)} is cut short, and its {size} ranks follow no "
        "pattern. Add the group to pg_config in the file's distributedInfo, with pg_name and ranks."
    )
