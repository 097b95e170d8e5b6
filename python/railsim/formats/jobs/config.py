"""The entries of a Hugging Face config, checked as they are read."""

from collections.abc import Collection
from typing import Any

from railsim._base.checks import shown, true_or_false, whole_number
from railsim._base.errors import InputError

_ORIGINAL = "original_max_position_embeddings"
_POSITIONS = ("max_position_embeddings", "n_positions", "n_ctx", "max_sequence_length")
_MAX_COUNT = 2**31


class Config:
    """A null entry counts as a missing one. `notes` gathers what a reader had to approximate."""

    def __init__(self, entries: dict[str, Any], seq_len: int | None = None) -> None:
        self._seq_len = seq_len
        self.entries = {key: value for key, value in entries.items() if value is not None}
        self.notes: list[str] = []

    def count(self, *keys: str, default: int | None = None) -> int:
        """The first of `keys` that the file has. One with a default may be zero."""
        for key in keys:
            if key in self.entries:
                return whole_number(
                    key, self.entries[key], least=int(default is None), most=_MAX_COUNT
                )
        if default is None:
            raise _missing(keys[0])
        return default

    def require(self, key: str) -> None:
        if not self.entries.get(key):
            raise _missing(key)

    def switch(self, key: str, default: bool) -> bool:
        return true_or_false(key, self.entries.get(key, default))

    def by_layer(self, *keys: str) -> list[Any]:
        """The first of `keys` that lists something for each layer, or else nothing."""
        for key in (key for key in keys if key in self.entries):
            if not isinstance(listed := self.entries[key], list | str):
                raise InputError(f"{shown(key, listed)} is not a list. Give an entry a layer.")
            return list(listed)
        return []

    def each_layer(self, key: str, layers: int, known: Collection[object]) -> list[Any]:
        """One of the `known` values for each layer, or nothing if the config lacks the key.

        Any further entries are those of the layers of multi-token prediction.
        """
        listed = self.by_layer(key)[:layers]
        if listed and len(listed) < layers:
            raise InputError(
                f"{key} lists {len(listed)} of {layers} layers. Give an entry a layer."
            )
        choices = list(known)
        if unknown := [entry for entry in listed if entry not in choices]:
            raise InputError(f"{shown(key, unknown[0])} is none of {choices}. Use rs.Model.")
        return listed

    def section(self, key: str) -> "Config":
        """The entries nested under a key, which are none if the config lacks it."""
        return _nested(key, self.entries.get(key, {}))

    def sections(self, key: str) -> list["Config"]:
        return [_nested(key, entries) for entries in self.by_layer(key)]

    def trained_length(self) -> int:
        """The user's `seq_len`, or else the context before any stretching of rotary positions."""
        if self._seq_len is not None:
            return whole_number("seq_len", self._seq_len, most=_MAX_COUNT)
        for key in ("rope_scaling", "rope_parameters"):
            scaling = self.entries.get(key)
            # Where kinds of layer differ in their scaling, each kind has a section.
            for one in (scaling, *scaling.values()) if isinstance(scaling, dict) else ():
                if isinstance(one, dict) and one.get(_ORIGINAL):
                    return Config(one).count(_ORIGINAL)
        if not self.entries.keys() & {_ORIGINAL, *_POSITIONS}:
            raise InputError(f"{_POSITIONS[0]} is missing. Give the length to train on as seq_len.")
        return self.count(_ORIGINAL, default=0) or self.count(*_POSITIONS)


def _missing(key: str) -> InputError:
    return InputError(f"{key} is missing. Use the config.json as it is published.")


def _nested(key: str, entries: object) -> Config:
    if not isinstance(entries, dict):
        raise InputError(f"{shown(key, entries)} is no JSON object. Use the published config.json.")
    return Config(entries)
