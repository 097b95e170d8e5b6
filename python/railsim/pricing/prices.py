"""Price lists: the prices of ports by speed and of switches by model, and the rules for cables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, get_args

from railsim._base.checks import finite_number, one_of, true_or_false, whole_number
from railsim._base.choices import PriceListName
from railsim._base.errors import InputError
from railsim._base.files import FilePath, as_path, errors_located_at
from railsim._base.resources import data_toml
from railsim._base.toml_files import as_list, read_toml, with_known_keys
from railsim._base.units import format_gigabits, parse_bandwidth
from railsim.fabric.graph import link_kind
from railsim.hardware.technology import technologies
from railsim.pricing.floor import Floor

# The numeric fields of `PortPrices`, which are also keys of a price file.
_FIGURES = tuple(
    f"{part}_{figure}"
    for part in ("switch", "transceiver", "copper")
    for figure in ("dollars", "watts")
)
_LINK_KINDS = (*map(link_kind, range(1, 21)), "border", "gpu-gpu", "gpu-switch", "switch-switch")
_GIVEN_BY_USER = "given by the user"
_CABLING = ("breakout", "single_mode_factor", "fibre_dollars", "floor")
PRICE_LISTS: tuple[PriceListName, ...] = get_args(PriceListName)


@dataclass(frozen=True)
class PortPrices:
    """The prices and watts at one speed. Switches are priced per port, and copper per cable."""

    speed: float
    switch_dollars: float
    switch_watts: float
    transceiver_dollars: float
    transceiver_watts: float
    copper_dollars: float
    copper_watts: float
    source: str
    copper_source: str

    def of_a_switch(self, figure: str, co_packaged: bool) -> float:
        """Returns the "dollars" or "watts" of a switch port, including any co-packaged optics."""
        parts = ("switch", "transceiver") if co_packaged else ("switch",)
        return float(sum(getattr(self, f"{part}_{figure}") for part in parts))


@dataclass(frozen=True)
class SwitchModel:
    """A model of switch that a price list offers. `speed` is the speed of one port."""

    name: str
    ports: int
    speed: float
    dollars: float
    watts: float
    source: str
    family: str | None = None
    """"infiniband" or "ethernet", as in `Technology.switches`. None suits any technology."""
    co_packaged: bool = False
    """Whether the optics are built in. Then it needs no transceivers, and `watts` covers them."""
    slowest: float = 0.0
    """The model is not chosen for a switch whose fastest link is slower than this."""
    most_links: int | None = None
    """The most links that all its ports can be split into, if there is a limit."""

    def radix_at(self, speed: float) -> int:
        """Returns how many links of this speed the model takes, if its ports are split."""
        return min(self.ports * math.floor(self.speed / speed + 1e-9), self.most_links or 2**16)

    def fits(self, radix: int, speed: float, family: str | None) -> bool:
        """Whether the model can serve as a switch with `radix` links of this speed.

        The model must be of the right family, and the links must use more than half its bandwidth.
        """
        return (
            (family is None or self.family in (None, family))
            and self.slowest <= speed <= self.speed
            and 0.5 < radix * speed / (self.ports * self.speed) <= 1 + 1e-9
        )


@dataclass(frozen=True)
class OpticalPort:
    """A port of an optical circuit switch."""

    dollars: float
    watts: float
    source: str


@dataclass(frozen=True)
class Prices:
    """A checked price list."""

    ports: tuple[PortPrices, ...]
    optical: OpticalPort
    copper: frozenset[str] = frozenset()
    """The kinds of link that are copper however long they are."""
    models: tuple[SwitchModel, ...] = ()
    breakout: float | None = None
    """The speed of the largest transceiver that slower links may share. None means no sharing."""
    floor: Floor | None = None
    """The floor plan that gives cables their lengths. Without one, fibre is free."""
    single_mode_factor: float = 1.0
    """How many times as much a transceiver costs on a link too long for multi-mode fibre."""
    fibre_dollars: float = 0.0
    """The price of a metre of fibre."""
    fibre_source: str = (
        "assumed: fibre is priced by the metre, with lengths from an assumed floor plan"
    )
    co_packaged: bool = False
    """Whether to buy models with co-packaged optics wherever one fits."""

    def model_for(self, radix: int, speed: float, family: str | None) -> SwitchModel | None:
        """Returns the cheapest model that fits, or None.

        Models with co-packaged optics are preferred if the list asks for them, and else ignored.
        """
        on_offer = (model for model in self.models if self.co_packaged or not model.co_packaged)
        fitting = (model for model in on_offer if model.fits(radix, speed, family))
        return min(fitting, key=lambda model: (not model.co_packaged, model.dollars), default=None)

    def is_co_packaged(self, radix: int, speed: float, family: str | None) -> bool:
        """Whether such a switch is bought with its optics built in."""
        model = self.model_for(radix, speed, family)
        return model is not None and model.co_packaged

    def at(self, speed: float) -> PortPrices:
        """Returns the prices at a speed. An unlisted speed is scaled from the nearest listed."""
        nearest = min(self.ports, key=lambda port: abs(math.log(port.speed / speed)))
        if math.isclose(nearest.speed, speed):
            return nearest
        scaled: dict[str, Any] = {
            name: getattr(nearest, name) * speed / nearest.speed for name in _FIGURES
        }
        source = (
            f"assumed: parts of {format_gigabits(speed)} are not listed, so they are priced in "
            f"proportion to parts of {format_gigabits(nearest.speed)}"
        )
        return PortPrices(speed, **scaled, source=source, copper_source=source)


PricesLike = PriceListName | Prices | Mapping[str, object] | FilePath | None
"""What a `prices` argument takes. `load_prices` turns any of these into `Prices`."""


def load_prices(prices: PricesLike) -> Prices:
    """Checks a user's `prices`, and returns the price list.

    The argument names a shipped list, or changes one through a TOML file or a dict with the same
    keys. None means "paper". A file whose name is that of a shipped list takes precedence.
    """
    if prices is None:
        return price_list("paper")
    if isinstance(prices, Prices):
        return prices
    if isinstance(prices, Mapping):
        return _changed(prices)
    path = as_path(prices)
    if str(path).isalpha() and not path.exists():
        return price_list(one_of("prices", str(path), PRICE_LISTS))
    content = read_toml(prices)
    with errors_located_at(prices):
        return _changed(content)


@cache
def price_list(name: PriceListName) -> Prices:
    """Loads a price list that ships with railsim."""
    if name == "shop":
        return replace(_changed(data_toml("shop_prices.toml")), fibre_source=Prices.fibre_source)
    table = data_toml("prices.toml")
    ports = (
        PortPrices(**row | {"speed": parse_bandwidth("speed", row["speed"])})
        for row in table["port"]
    )
    return Prices(tuple(ports), OpticalPort(**table["optical"]))


def radixes_on_sale(prices: Prices, speed: float, family: str) -> list[int]:
    """Lists the radixes at which the price list's switch models take links of this speed.

    A list without models uses the shop's. If the links are too slow to fill any model, the result
    is the port count of the smallest model.
    """
    models = prices.models or price_list("shop").models
    on_offer = [model for model in models if prices.co_packaged or not model.co_packaged]
    fitting = {
        model.radix_at(speed)
        for model in on_offer
        if model.fits(model.radix_at(speed), speed, family)
    }
    faster = [
        model.ports for model in on_offer if model.family in (None, family) and model.speed >= speed
    ]
    return sorted(fitting) or sorted(faster)[:1]


def _changed(changes: Mapping[str, object]) -> Prices:
    """Applies the keys of a user's price file to the shipped list that `base` names."""
    keys = ["version", "base", "copper", "port", "switch", "optical", "co_packaged"]
    settings = with_known_keys("prices", changes, [*keys, *_FIGURES, *_CABLING])
    old = price_list(one_of("base", settings.get("base", "paper"), PRICE_LISTS))
    at_every_speed = {name: settings[name] for name in _FIGURES if name in settings}
    base = replace(old, ports=tuple(_changed_port(port, at_every_speed) for port in old.ports))
    ports = {port.speed: port for port in base.ports}
    for entry in as_list(settings.get("port", [])):
        row = with_known_keys("port", entry, ["speed", "source", "copper_source", *_FIGURES])
        if "speed" not in row:
            raise InputError("A port has no speed. Give it one, such as speed = '800Gb/s'.")
        speed = parse_bandwidth("speed", row["speed"])
        ports[speed] = _changed_port(base.at(speed), row)
    copper = [one_of("copper", kind, _LINK_KINDS) for kind in as_list(settings.get("copper", []))]
    new = replace(old, ports=tuple(ports.values()), copper=frozenset(copper))
    new = replace(new, co_packaged=true_or_false("co_packaged", settings.get("co_packaged", False)))
    if "optical" in settings:
        row = with_known_keys("optical", settings["optical"], ["dollars", "watts"])
        figures = {name: finite_number(name, figure, most=1e12) for name, figure in row.items()}
        new = replace(new, optical=replace(old.optical, source=_GIVEN_BY_USER, **figures))
    if "switch" in settings:
        new = replace(new, models=tuple(_model(row, new) for row in as_list(settings["switch"])))
    elif new.ports != old.ports:
        new = replace(new, models=tuple(_repriced(model, old, new) for model in old.models))
    return _with_cabling(new, settings)


def _model(entry: object, prices: Prices) -> SwitchModel:
    """Checks a `[[switch]]` table. Its dollars and watts default to the sum over its ports."""
    row = with_known_keys("switch", entry, [field.name for field in fields(SwitchModel)])
    if missing := [key for key in ("name", "ports", "speed") if key not in row]:
        raise InputError(f"A switch has no {missing[0]}. Give it a name, ports and a speed.")
    count = whole_number("ports", row["ports"])
    port = prices.at(parse_bandwidth("speed", row["speed"]))
    co_packaged = true_or_false("co_packaged", row.get("co_packaged", False))
    dollars, watts = (
        finite_number(
            figure, row.get(figure, count * port.of_a_switch(figure, co_packaged)), most=1e18
        )
        for figure in ("dollars", "watts")
    )
    slowest = parse_bandwidth("slowest", row["slowest"]) if "slowest" in row else 0.0
    if slowest > port.speed:
        raise InputError(
            f"slowest={row['slowest']!r} is above the switch's speed, so nothing would fit it. "
            f"Use {row['speed']!r} or less."
        )
    families = dict.fromkeys(technology.switches for technology in technologies().values())
    family = one_of("family", row["family"], families) if "family" in row else None
    source = str(row.get("source", _GIVEN_BY_USER))
    name = str(row["name"])
    most_links = (
        whole_number("most_links", row["most_links"], least=count) if "most_links" in row else None
    )
    return SwitchModel(
        name, count, port.speed, dollars, watts, source, family, co_packaged, slowest, most_links
    )


def _repriced(model: SwitchModel, old: Prices, new: Prices) -> SwitchModel:
    """Updates a shipped model after the user changed the price or the watts of its ports.

    Co-packaged optics are assumed to cost as much as transceivers, but not to draw as much. So a
    change to only the transceivers' watts leaves the model's watts alone.
    """
    old_port = old.at(model.speed)
    new_port = new.at(model.speed)
    port_dollars = new_port.of_a_switch("dollars", model.co_packaged)
    if port_dollars != old_port.of_a_switch("dollars", model.co_packaged):
        model = replace(model, source=new_port.source, dollars=model.ports * port_dollars)
    if new_port.switch_watts != old_port.switch_watts:
        watts = model.ports * new_port.of_a_switch("watts", model.co_packaged)
        model = replace(model, source=new_port.source, watts=watts)
    return model


def _with_cabling(prices: Prices, settings: dict[str, Any]) -> Prices:
    """Applies a price file's keys for cables. `false` turns `breakout` or `floor` off."""
    changes: dict[str, Any] = {
        key: finite_number(key, settings[key], most=1e12)
        for key in ("single_mode_factor", "fibre_dollars")
        if key in settings
    }
    if "fibre_dollars" in settings:
        changes["fibre_source"] = _GIVEN_BY_USER
    for key, read in {"breakout": parse_bandwidth, "floor": _floor}.items():
        if key in settings:
            changes[key] = None if settings[key] is False else read(key, settings[key])
    return replace(prices, **changes)


def _floor(name: str, table: object) -> Floor:
    """Checks a `[floor]` table. A key that it leaves out has the value in the shop's list."""
    row = data_toml("shop_prices.toml")["floor"] | with_known_keys(
        name, table, [field.name for field in fields(Floor)]
    )
    figures: dict[str, Any] = {
        key: whole_number(key, value, most=10**9)
        if "_per_" in key
        else finite_number(key, value, least=0.01, most=1e6)
        for key, value in row.items()
    }
    return Floor(**figures)


def _changed_port(port: PortPrices, row: Mapping[str, object]) -> PortPrices:
    """Applies a row's prices and watts to a port, and records where they came from."""
    changes: dict[str, Any] = {
        name: finite_number(name, row[name], most=1e12) for name in _FIGURES if name in row
    }
    sources = {"copper_source" if name.startswith("copper") else "source" for name in changes}
    changes |= {key: str(row.get(key, _GIVEN_BY_USER)) for key in sources}
    return replace(port, **changes)
