"""Matches the names that grid files give a region, such as `DE`, `BZN|DE-LU` and `Germany/Luxembourg`."""

import re
import unicodedata
from collections.abc import Iterable

_COUNTRY_NAMES = {
    "at": "austria österreich",
    "be": "belgium belgien",
    "ch": "switzerland schweiz",
    "cz": "czechia tschechien",
    "de": "germany deutschland ger",
    "dk": "denmark dänemark",
    "es": "spain spanien",
    "fi": "finland finnland",
    "fr": "france frankreich",
    "gb": "uk",
    "hu": "hungary ungarn",
    "it": "italy italien",
    "lu": "luxembourg luxemburg",
    "nl": "netherlands niederlande",
    "no": "norway norwegen",
    "pl": "poland polen",
    "se": "sweden schweden",
    "si": "slovenia slowenien",
}
_COUNTRY_CODES = {name: code for code, names in _COUNTRY_NAMES.items() for name in names.split()}
_KNOWN_CODES = {*_COUNTRY_NAMES, *re.findall("..", "aubgbrcaeegrhriejpkrltlvnzptrorsskus")}
_AREA_TYPE = re.compile(r"^(?:BZN|CTA|CTY|MBA)\|", re.IGNORECASE)  # ENTSO-E's prefixes


def strip_area_type(name: str) -> str:
    return _AREA_TYPE.sub("", name)


def get_region_key(name: str) -> tuple[str, ...]:
    """Return the words and numbers of `name`, with country names as codes. `SE-SE3` and `Sweden 3` are equal."""
    words = re.findall(r"[^\W\d_]+|\d+|∅", unicodedata.normalize("NFKC", strip_area_type(name)).casefold())
    return tuple(dict.fromkeys(_COUNTRY_CODES.get(word, word) for word in words if word != "of"))


def is_zone_code(name: str) -> bool:
    """Return whether `name` is a country or one of its bidding zones."""
    key = get_region_key(name)
    is_phrase = re.match(r"[a-zA-Z][a-z] \D", name) is not None  # such as `no VAT`
    return bool(key) and key[0] in _KNOWN_CODES and not is_phrase


def match_region(names: Iterable[str], requested: str) -> list[str]:
    """Return the `names` that equal `requested`, or else those of its country or that country's bidding zones."""
    requested_key, keys = get_region_key(requested), {name: get_region_key(name) for name in names}
    if exact := [name for name, key in keys.items() if "".join(key) == "".join(requested_key)]:
        return exact
    return [
        name
        for name, key in keys.items()
        if is_zone_code(name) and key[:1] == requested_key[:1] and 1 in (len(key), len(requested_key))
    ]
