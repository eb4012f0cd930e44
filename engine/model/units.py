"""The units of length and time: those of the Open Microscopy Environment (OME), which include all SI prefixes."""

from typing import NamedTuple


class Unit(NamedTuple):
    """A unit of length or time."""

    name: str
    symbol: str
    """The unit's name in OME-XML."""
    si_factor: float
    """The unit's size in meters or seconds."""
    is_in_ome_zarr: bool = True
    """Whether OME-Zarr allows `name`."""

    @property
    def ascii_text(self) -> str:
        """The symbol, such as "um", or the name if the symbol has no ASCII spelling."""
        symbol = self.symbol.replace("\N{MICRO SIGN}", "u")
        return symbol if symbol.isascii() else self.name


_SI_PREFIXES = (
    *(("yotta", "Y", 24), ("zetta", "Z", 21), ("exa", "E", 18), ("peta", "P", 15), ("tera", "T", 12)),
    *(("giga", "G", 9), ("mega", "M", 6), ("kilo", "k", 3), ("hecto", "h", 2), ("deca", "da", 1), ("", "", 0)),
    *(("deci", "d", -1), ("centi", "c", -2), ("milli", "m", -3), ("micro", "\N{MICRO SIGN}", -6), ("nano", "n", -9)),
    *(("pico", "p", -12), ("femto", "f", -15), ("atto", "a", -18), ("zepto", "z", -21), ("yocto", "y", -24)),
)


def _list_prefixed_units(name: str, symbol: str) -> list[Unit]:
    """Return the SI unit with `name` and `symbol`, alone and with each prefix."""
    return [
        Unit(prefix + name, prefix_symbol + symbol, float(f"1e{exponent}"), prefix != "deca")
        for prefix, prefix_symbol, exponent in _SI_PREFIXES
    ]


LENGTH_UNITS = (
    *_list_prefixed_units("meter", "m"),
    Unit("angstrom", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}", 1e-10),
    Unit("thou", "thou", 0.0254e-3, False),
    Unit("point", "pt", 0.0254 / 72, False),
    Unit("line", "li", 0.0254 / 12, False),
    Unit("inch", "in", 0.0254),
    Unit("foot", "ft", 0.3048),
    Unit("yard", "yd", 0.9144),
    Unit("mile", "mi", 1609.344),
    Unit("astronomical unit", "ua", 149_597_870_700.0, False),
    Unit("light year", "ly", 9_460_730_472_580_800.0, False),
    Unit("parsec", "pc", 3.085677581491367e16),
)
TIME_UNITS = (
    *_list_prefixed_units("second", "s"),
    Unit("minute", "min", 60.0),
    Unit("hour", "h", 3600.0),
    Unit("day", "d", 86400.0),
)
_ALIASES = {
    "meter": ("m",),  # these symbols are also recognized in capitals, unless that spells another unit
    "kilometer": ("km",),
    "centimeter": ("cm",),
    "millimeter": ("mm",),
    "micrometer": ("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "micron", "microns", "micro"),
    "nanometer": ("nm",),
    "angstrom": ("\N{LATIN SMALL LETTER A WITH RING ABOVE}", "ångström"),
    "inch": ("inches",),
    "foot": ("feet",),
    "nanosecond": ("nsec",),
    "microsecond": ("us", "\N{GREEK SMALL LETTER MU}s", "usec"),
    "millisecond": ("msec", "msecs"),
    "second": ("sec", "secs"),
    "minute": ("mins",),
    "hour": ("hr", "hrs"),
}
_COUNT_NAMES = ("point", "line")  # in a file, these names more often count samples than measure a length


def _index_units(units: tuple[Unit, ...]) -> tuple[dict[str, Unit], dict[str, Unit]]:
    """Return `units` by their exact symbols, and by their lowercase names, plurals and aliases."""
    named_units = [unit for unit in units if unit.name not in _COUNT_NAMES]
    by_name = {
        name: unit for unit in named_units for name in (unit.name, f"{unit.name}s", *_ALIASES.get(unit.name, ()))
    }
    return {unit.symbol: unit for unit in units}, by_name


_LENGTH_INDEX, _TIME_INDEX = _index_units(LENGTH_UNITS), _index_units(TIME_UNITS)


def _find_unit(text: str, by_symbol: dict[str, Unit], by_name: dict[str, Unit]) -> Unit | None:
    """Return the unit for `text` in `by_symbol`, or else in `by_name`, or None."""
    return by_symbol.get(text.strip()) or by_name.get(text.strip().lower().replace("metre", "meter"))


def parse_length_unit(text: str) -> Unit | None:
    """Return the unit of length whose symbol or name is `text`, or None."""
    return _find_unit(text, *_LENGTH_INDEX)


def parse_time_unit(text: str) -> Unit | None:
    """Return the unit of time whose symbol or name is `text`, or None. "hours since 2000-01-01" is the hour."""
    return _find_unit(text.partition(" since ")[0], *_TIME_INDEX)
