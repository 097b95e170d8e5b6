"""Reads the entries of a Hugging Face config, and checks each entry as it is read."""

from collections.abc import Collection
from typing import Any

from railsim._base.checks import shown, true_or_false, whole_number
from railsim._base.errors import InputError

_UNSCALED_CONTEXT_KEY = "original_max_position_embeddings"
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_sequence_length")
_MAX_COUNT = 2**31


class HuggingFaceConfig:
    """The entries of a `config.json`, or of a section of it. A null entry counts as missing.

    The functions that read the config append to `notes` whatever they had to approximate.
    """

    def __init__(self, entries: dict[str, Any], seq_len: int | None = None) -> None:
        self._seq_len = seq_len
        self.entries = {key: value for key, value in entries.items() if value is not None}
        self.notes: list[str] = []

    def count(self, *keys: str, default: int | None = None) -> int:
        """Reads a whole number from the first of `keys` that the config has.

        Without a `default`, the entry is required and must be positive. With one, it may be zero.
        """
        least = 1 if default is None else 0
        for key in keys:
            if key in self.entries:
                return whole_number(key, self.entries[key], least=least, most=_MAX_COUNT)
        if default is None:
            raise _missing_key_error(keys[0])
        return default

    def require(self, key: str) -> None:
        """Refuses a config in which this entry is missing or empty."""
        if not self.entries.get(key):
            raise _missing_key_error(key)

    def switch(self, key: str, default: bool) -> bool:
        """Reads an entry that is true or false."""
        return true_or_false(key, self.entries.get(key, default))

    def items(self, *keys: str) -> list[Any]:
        """Reads a list from the first of `keys` that the config has, or returns an empty list.

        A string counts as the list of its letters.
        """
        for key in keys:
            if key not in self.entries:
                continue
            value = self.entries[key]
            if not isinstance(value, list | str):
                raise InputError(
                    f"{shown(key, value)} is not a list. Give one entry for each layer."
                )
            return list(value)
        return []

    def per_layer(self, key: str, layers: int, allowed: Collection[object]) -> list[Any]:
        """Reads one of the `allowed` values for each layer. A missing key gives an empty list.

        Entries past the last layer describe the layers of multi-token prediction, and are dropped.
        """
        values = self.items(key)[:layers]
        if values and len(values) < layers:
            raise InputError(
                f"{key} lists {len(values)} of {layers} layers. Give one entry for each layer."
            )
        choices = list(allowed)
        if unknown := [value for value in values if value not in choices]:
            raise InputError(
                f"{shown(key, unknown[0])} is not one of {choices}. Describe the model with "
                "rs.Model instead."
            )
        return values

    def section(self, key: str) -> "HuggingFaceConfig":
        """Reads the object nested under a key. A missing key gives an empty section."""
        return _as_section(key, self.entries.get(key, {}))

    def sections(self, key: str) -> list["HuggingFaceConfig"]:
        """Reads the list of objects nested under a key."""
        return [_as_section(key, entries) for entries in self.items(key)]

    def training_length(self) -> int:
        """Returns the user's `seq_len`, or else the context length before any RoPE scaling."""
        if self._seq_len is not None:
            return whole_number("seq_len", self._seq_len, most=_MAX_COUNT)
        for key in ("rope_scaling", "rope_parameters"):
            scaling = self.entries.get(key)
            if not isinstance(scaling, dict):
                continue
            # If the types of layer are scaled differently, each type has a nested section.
            for section in (scaling, *scaling.values()):
                if isinstance(section, dict) and section.get(_UNSCALED_CONTEXT_KEY):
                    return HuggingFaceConfig(section).count(_UNSCALED_CONTEXT_KEY)
        if not self.entries.keys() & {_UNSCALED_CONTEXT_KEY, *_CONTEXT_KEYS}:
            raise InputError(
                f"{_CONTEXT_KEYS[0]} is missing. Give the length to train on as seq_len."
            )
        return self.count(_UNSCALED_CONTEXT_KEY, default=0) or self.count(*_CONTEXT_KEYS)


def _missing_key_error(key: str) -> InputError:
    return InputError(f"{key} is missing. Use the config.json as it is published.")


def _as_section(key: str, entries: object) -> HuggingFaceConfig:
    if not isinstance(entries, dict):
        raise InputError(
            f"{shown(key, entries)} is not a JSON object. Use the config.json as it is published."
        )
    return HuggingFaceConfig(entries)
