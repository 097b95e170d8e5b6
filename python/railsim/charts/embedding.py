"""Chart classes that keep users' text from being read as markup in HTML or SVG.

Altair pastes a chart's JSON into a script element unescaped. A name that holds `</script>` would
therefore end the script, and such names can come from files that people share.
"""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import altair as alt

from railsim._base.text import printable, safe_in_script

T = TypeVar("T", bound=alt.TopLevelMixin)

if TYPE_CHECKING:
    _MixinBase = alt.TopLevelMixin
else:
    # Altair's `from_dict` tries to build every direct subclass of `TopLevelMixin`. The mixin below
    # is not a chart, so at run time it must not be such a subclass.
    _MixinBase = object


class _ScriptEncoder(json.JSONEncoder):
    def iterencode(self, o: Any, _one_shot: bool = False) -> Iterator[str]:
        return map(safe_in_script, super().iterencode(o, _one_shot))


class _EscapingMixin(_MixinBase):
    def to_dict(self, *args: Any, **options: Any) -> dict[str, Any]:
        spec: dict[str, Any] = _all_printable(super().to_dict(*args, **options))
        return spec

    def to_html(self, *args: Any, **options: Any) -> str:
        return super().to_html(*args, **_with_script_encoder(options))

    def save(self, *args: Any, **options: Any) -> None:
        super().save(*args, **_with_script_encoder(options))

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> Any:
        # The user's renderer may not accept a JSON encoder, so its HTML is escaped afterwards.
        bundle: Any = super()._repr_mimebundle_(*args, **options)
        if isinstance(bundle, dict) and "text/html" in bundle:
            spec = json.dumps(self.to_dict(context={"pre_transform": False}))
            bundle["text/html"] = bundle["text/html"].replace(spec, safe_in_script(spec))
        return bundle


# These classes keep Altair's names, because a chart shows its class's name in its `repr`.
class Chart(_EscapingMixin, alt.Chart): ...


class LayerChart(_EscapingMixin, alt.LayerChart): ...


class FacetChart(_EscapingMixin, alt.FacetChart): ...


class HConcatChart(_EscapingMixin, alt.HConcatChart): ...


class VConcatChart(_EscapingMixin, alt.VConcatChart): ...


_ESCAPING_CLASSES: dict[type, type] = {
    alt.Chart: Chart,
    alt.LayerChart: LayerChart,
    alt.FacetChart: FacetChart,
    alt.HConcatChart: HConcatChart,
    alt.VConcatChart: VConcatChart,
}


def with_escaping(chart: T) -> T:
    """Copies a chart into the matching class above. Altair's later copies keep that class."""
    copy: Any = chart.copy(deep=False)
    escaping_class = next(
        escaping for plain, escaping in _ESCAPING_CLASSES.items() if isinstance(chart, plain)
    )
    # Altair would treat a plain assignment as setting a property of the chart.
    object.__setattr__(copy, "__class__", escaping_class)
    return copy  # type: ignore[no-any-return]


def _with_script_encoder(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"json_kwds": {"cls": _ScriptEncoder} | (options.get("json_kwds") or {})}


def _all_printable(part: Any) -> Any:
    """Spells out the control codes in every string of a specification. SVG cannot hold them."""
    if isinstance(part, dict):
        return {key: _all_printable(value) for key, value in part.items()}
    if isinstance(part, list):
        return [_all_printable(value) for value in part]
    return printable(part) if isinstance(part, str) else part
