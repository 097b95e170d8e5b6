"""Price lists: ports by speed, switches by model, and how cables are laid."""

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

_FIGURES = tuple(
    f"{part}_{figure}"
    for part in ("switch", "transceiver", "copper")
    for figure in ("dollars", "watts")
)
_LINK_KINDS = (*map(link_kind, range(1, 21)), "border", "gpu-gpu", "gpu-switch", "switch-switch")
_USERS_OWN = "given by the user"
_CABLING = ("breakout", "single_mode_factor", "fibre_dollars", "floor")
PRICE_LISTS: tuple[PriceListName, ...] = get_args(PriceListName)


@dataclass(frozen=True)
class Port:
    """The prices at one port speed. A switch is priced by the port, copper by the cable."""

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
        """The "dollars" or "watts" of a switch's port, with a transceiver's if that is built in."""
        parts = ("switch", "transceiver") if co_packaged else ("switch",)
        return float(sum(getattr(self, f"{part}_{figure}") for part in parts))


@dataclass(frozen=True)
class SwitchModel:
    name: str
    ports: int
    speed: float
    dollars: float
    watts: float
    source: str
    family: str | None = None
    """The technologies' name for their switches. None suits any technology."""
    co_packaged: bool = False
    """Whether its optics are built in. It then takes no transceivers, and `watts` includes them."""
    slowest: float = 0.0
    """It is not chosen for a switch whose fastest link is slower than this."""
    most_links: int | None = None
    """Into how many links its ports can be split in all, if that is limited."""

    def radix_at(self, speed: float) -> int:
        return min(self.ports * math.floor(self.speed / speed + 1e-9), self.most_links or 2**16)

    def fits(self, radix: int, speed: float, family: str | None) -> bool:
        """Whether it is of that family, and these ports fit it and fill more than half of it."""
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
    ports: tuple[Port, ...]
    optical: OpticalPort
    copper: frozenset[str] = frozenset()
    """The kinds of link that are copper however long they are."""
    models: tuple[SwitchModel, ...] = ()
    breakout: float | None = None
    """The speed of the largest transceiver that slower links may share."""
    floor: Floor | None = None
    single_mode_factor: float = 1.0
    fibre_dollars: float = 0.0
    """For a metre."""
    fibre_source: str = "assumed: fibre by the metre, on a floor plan that is assumed too"
    co_packaged: bool = False
    """Whether to buy models with co-packaged optics wherever one fits."""

    def model_for(self, radix: int, speed: float, family: str | None) -> SwitchModel | None:
        """The cheapest model that fits. Co-packaged ones come first if asked for, or not at all."""
        on_offer = (one for one in self.models if self.co_packaged or not one.co_packaged)
        fitting = (one for one in on_offer if one.fits(radix, speed, family))
        return min(fitting, key=lambda one: (not one.co_packaged, one.dollars), default=None)

    def is_co_packaged(self, radix: int, speed: float, family: str | None) -> bool:
        """Whether such a switch is bought with its optics built in."""
        model = self.model_for(radix, speed, family)
        return model is not None and model.co_packaged

    def at(self, speed: float) -> Port:
        nearest = min(self.ports, key=lambda port: abs(math.log(port.speed / speed)))
        if math.isclose(nearest.speed, speed):
            return nearest
        scaled: dict[str, Any] = {
            name: getattr(nearest, name) * speed / nearest.speed for name in _FIGURES
        }
        source = f"assumed: in proportion to {format_gigabits(nearest.speed)}"
        return Port(speed, **scaled, source=source, copper_source=source)


PricesLike = Prices | Mapping[str, object] | FilePath | None


def load_prices(prices: PricesLike) -> Prices:
    """A list by its name, or one changed by a TOML file or by a dict of the same shape."""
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
def price_list(name: str) -> Prices:
    if name == "shop":
        return replace(_changed(data_toml("shop_prices.toml")), fibre_source=Prices.fibre_source)
    table = data_toml("prices.toml")
    ports = (
        Port(**row | {"speed": parse_bandwidth("speed", row["speed"])}) for row in table["port"]
    )
    return Prices(tuple(ports), OpticalPort(**table["optical"]))


def radixes_on_sale(prices: Prices, speed: float, family: str) -> list[int]:
    """How many links of this speed the list's models take, or the shop's if the list has none.

    Links that are too slow to fill any model get the ports of the smallest.
    """
    models = prices.models or price_list("shop").models
    on_offer = [one for one in models if prices.co_packaged or not one.co_packaged]
    fitting = {
        one.radix_at(speed) for one in on_offer if one.fits(one.radix_at(speed), speed, family)
    }
    faster = [one.ports for one in on_offer if one.family in (None, family) and one.speed >= speed]
    return sorted(fitting) or sorted(faster)[:1]


def _changed(changes: Mapping[str, object]) -> Prices:
    keys = ["version", "base", "copper", "port", "switch", "optical", "co_packaged"]
    given = with_known_keys("prices", changes, [*keys, *_FIGURES, *_CABLING])
    old = price_list(one_of("base", given.get("base", "paper"), PRICE_LISTS))
    everywhere = {name: given[name] for name in _FIGURES if name in given}
    base = replace(old, ports=tuple(_changed_port(port, everywhere) for port in old.ports))
    ports = {port.speed: port for port in base.ports}
    for entry in as_list(given.get("port", [])):
        row = with_known_keys("port", entry, ["speed", "source", "copper_source", *_FIGURES])
        if "speed" not in row:
            raise InputError("A port has no speed. Give it one, such as speed = '800Gb/s'.")
        speed = parse_bandwidth("speed", row["speed"])
        ports[speed] = _changed_port(base.at(speed), row)
    copper = [one_of("copper", kind, _LINK_KINDS) for kind in as_list(given.get("copper", []))]
    new = replace(old, ports=tuple(ports.values()), copper=frozenset(copper))
    new = replace(new, co_packaged=true_or_false("co_packaged", given.get("co_packaged", False)))
    if "optical" in given:
        row = with_known_keys("optical", given["optical"], ["dollars", "watts"])
        figures = {name: finite_number(name, figure, most=1e12) for name, figure in row.items()}
        new = replace(new, optical=replace(old.optical, source=_USERS_OWN, **figures))
    if "switch" in given:
        new = replace(new, models=tuple(_model(row, new) for row in as_list(given["switch"])))
    elif new.ports != old.ports:
        new = replace(new, models=tuple(_repriced(model, old, new) for model in old.models))
    return _with_cabling(new, given)


def _model(entry: object, prices: Prices) -> SwitchModel:
    """What a model leaves out is what its ports cost or draw."""
    row = with_known_keys("switch", entry, [one.name for one in fields(SwitchModel)])
    if missing := [key for key in ("name", "ports", "speed") if key not in row]:
        raise InputError(f"A switch has no {missing[0]}. Give it a name, ports and a speed.")
    count, port = (
        whole_number("ports", row["ports"]),
        prices.at(parse_bandwidth("speed", row["speed"])),
    )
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
    families = dict.fromkeys(one.switches for one in technologies().values())
    family = one_of("family", row["family"], families) if "family" in row else None
    source = str(row.get("source", _USERS_OWN))
    name = str(row["name"])
    most_links = (
        whole_number("most_links", row["most_links"], least=count) if "most_links" in row else None
    )
    return SwitchModel(
        name, count, port.speed, dollars, watts, source, family, co_packaged, slowest, most_links
    )


def _repriced(model: SwitchModel, old: Prices, new: Prices) -> SwitchModel:
    """A named list's model follows any figure that the user gives for its ports.

    Built-in optics are assumed to cost what transceivers do, but not to draw what those draw.
    """
    before, port, has_optics = old.at(model.speed), new.at(model.speed), model.co_packaged
    if (dollars := port.of_a_switch("dollars", has_optics)) != before.of_a_switch(
        "dollars", has_optics
    ):
        model = replace(model, source=port.source, dollars=model.ports * dollars)
    if port.switch_watts != before.switch_watts:
        watts = model.ports * port.of_a_switch("watts", has_optics)
        model = replace(model, source=port.source, watts=watts)
    return model


def _with_cabling(prices: Prices, given: dict[str, Any]) -> Prices:
    """`false` turns breakout or the floor plan off."""
    changes: dict[str, Any] = {
        key: finite_number(key, given[key], most=1e12)
        for key in ("single_mode_factor", "fibre_dollars")
        if key in given
    }
    if "fibre_dollars" in given:
        changes["fibre_source"] = _USERS_OWN
    for key, read in {"breakout": parse_bandwidth, "floor": _floor}.items():
        if key in given:
            changes[key] = None if given[key] is False else read(key, given[key])
    return replace(prices, **changes)


def _floor(name: str, table: object) -> Floor:
    """What a table leaves out is as in the shop's plan."""
    row = data_toml("shop_prices.toml")["floor"] | with_known_keys(
        name, table, [one.name for one in fields(Floor)]
    )
    figures: dict[str, Any] = {
        key: whole_number(key, value, most=10**9)
        if "_per_" in key
        else finite_number(key, value, least=0.01, most=1e6)
        for key, value in row.items()
    }
    return Floor(**figures)


def _changed_port(port: Port, row: Mapping[str, object]) -> Port:
    changes: dict[str, Any] = {n: finite_number(n, row[n], most=1e12) for n in _FIGURES if n in row}
    sources = {"copper_source" if name.startswith("copper") else "source" for name in changes}
    changes |= {key: str(row.get(key, _USERS_OWN)) for key in sources}
    return replace(port, **changes)
