"""Altair's charts, with text that stays text when they become HTML or SVG.

Altair pastes a chart's JSON into a script element as it is, so a name that holds `</script>` would
end the script and be read as markup. Names come from files that people share.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import altair as alt

from railsim._base.text import printable, safe_in_script

T = TypeVar("T", bound=alt.TopLevelMixin)

if TYPE_CHECKING:
    _AnyChart = alt.TopLevelMixin
else:
    # Altair's `from_dict` tries every direct subclass of that one, and this is no chart.
    _AnyChart = object


class _ScriptEncoder(json.JSONEncoder):
    def iterencode(self, o: Any, _one_shot: bool = False) -> Iterator[str]:
        return map(safe_in_script, super().iterencode(o, _one_shot))


class _Escaping(_AnyChart):
    def to_dict(self, *args: Any, **options: Any) -> dict[str, Any]:
        spec: dict[str, Any] = _all_printable(super().to_dict(*args, **options))
        return spec

    def to_html(self, *args: Any, **options: Any) -> str:
        return super().to_html(*args, **_escaping(options))

    def save(self, *args: Any, **options: Any) -> None:
        super().save(*args, **_escaping(options))

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> Any:
        # The renderer is the user's choice and may take no encoder, so its HTML is mended after.
        bundle: Any = super()._repr_mimebundle_(*args, **options)
        if isinstance(bundle, dict) and "text/html" in bundle:
            spec = json.dumps(self.to_dict(context={"pre_transform": False}))
            bundle["text/html"] = bundle["text/html"].replace(spec, safe_in_script(spec))
        return bundle


class Chart(_Escaping, alt.Chart): ...


class LayerChart(_Escaping, alt.LayerChart): ...


class FacetChart(_Escaping, alt.FacetChart): ...


class HConcatChart(_Escaping, alt.HConcatChart): ...


class VConcatChart(_Escaping, alt.VConcatChart): ...


def escaping(chart: T) -> T:
    """A copy of the chart as one of the classes above. Altair's own copies keep that class."""
    copy: Any = chart.copy(deep=False)
    kind = next(one for one in _Escaping.__subclasses__() if isinstance(chart, one.__bases__[-1]))
    # Altair would take a plain assignment for a property of the chart.
    object.__setattr__(copy, "__class__", kind)
    return copy  # type: ignore[no-any-return]


def _escaping(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"json_kwds": {"cls": _ScriptEncoder} | (options.get("json_kwds") or {})}


def _all_printable(part: Any) -> Any:
    """An SVG is XML, which cannot hold control codes."""
    if isinstance(part, dict):
        return {key: _all_printable(value) for key, value in part.items()}
    if isinstance(part, list):
        return [_all_printable(value) for value in part]
    return printable(part) if isinstance(part, str) else part
