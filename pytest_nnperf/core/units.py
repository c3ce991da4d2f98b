"""Quantities as people type them, and as we print them."""

from __future__ import annotations

import numbers
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal

from .errors import NnperfError, suggest

_QUANTITY = re.compile(r"([+-]?(?:[0-9][0-9_,]*\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?) *(.*)", re.DOTALL)
# One comma may be a decimal mark. Two, or a comma and a point, can only group thousands.
_GROUPED = re.compile(r"\+?[0-9]{1,3}(?:(?:,[0-9]{3}){2,}(?:\.[0-9]*)?|,[0-9]{3}\.[0-9]+)")
_LARGEST = Decimal("1e30")

_SI = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_COUNT = _SI | {"b": 10**9, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_FLOPS = {
    prefix + noun: scale * factor
    for prefix, scale in _COUNT.items()
    for noun, factor in {"": 1, "flop": 1, "flops": 1, "mac": 2, "macs": 2}.items()
}
_PARAMS = {prefix + noun: scale for prefix, scale in _COUNT.items() for noun in ("", "params", "parameters")}
_BYTES = (
    {"": 1, "byte": 1, "bytes": 1}
    | {prefix + "b": scale for prefix, scale in _SI.items()}
    | {prefix + "ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
)
_SECONDS = {
    name: Decimal(scale)
    for names, scale in {
        ("", "s", "sec", "secs", "second", "seconds"): "1",
        ("ms", "msec", "millisecond", "milliseconds"): "1e-3",
        ("us", "μs", "usec", "microsecond", "microseconds"): "1e-6",
        ("ns",): "1e-9",
        ("min", "minute", "minutes"): "60",
    }.items()
    for name in names
}
_PER = {"/s": Decimal(1), "/sec": Decimal(1), "/second": Decimal(1), "persecond": Decimal(1), "/min": 1 / Decimal(60)}
_RATES = {noun + per: scale for noun in ("", "req", "requests") for per, scale in _PER.items()}
_RATES |= {"": Decimal(1), "rps": Decimal(1), "qps": Decimal(1), "k/s": Decimal(1000)}
_SHARES = {"": Decimal(1), "%": Decimal("0.01"), "percent": Decimal("0.01")}


def _parse(value: object, units: Mapping[str, int | Decimal], what: str, example: str) -> tuple[Decimal, str]:
    """The amount in base units, and the unit that was typed."""

    def refuse(reason: str) -> NnperfError:
        return NnperfError(f"{what}: {value!r} {reason}")

    if isinstance(value, bool) or not isinstance(value, str | numbers.Real | Decimal):
        raise refuse(f"is not a quantity. Write it like {example}.")
    text = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("\N{MINUS SIGN}", "-")
    match = _QUANTITY.fullmatch(text) if len(text) < 100 else None
    if not match:
        raise refuse(f"is not a finite number. Write it like {example}.")
    digits, unit = match[1].replace("_", ""), match[2].replace(" ", "")
    if "," in digits and not _GROUPED.fullmatch(digits):
        readings = [f"{digits.replace(',', mark)} {match[2]}".strip() for mark in ("", ".")]
        raise refuse(f"is ambiguous because of its comma. Write {readings[0]!r} or {readings[1]!r}.")
    if units is _BYTES and unit and unit in _SI:
        raise refuse(f"is ambiguous. Write '{digits} {unit.upper()}B' or '{digits} {unit.upper()}iB'.")
    if unit not in units:
        raise refuse(f"has an unknown unit {unit!r}. {suggest(unit, filter(None, units))} Write it like {example}.")
    amount = Decimal(digits.replace(",", "")) * units[unit]
    if amount < 0:
        raise refuse(f"is negative. Write it like {example}.")
    if amount > _LARGEST:
        raise refuse(f"is too large. Write it like {example}.")
    return amount, unit


def parse_flops(value: object, what: str) -> int:
    return int(_parse(value, _FLOPS, what, "1e9, '1.5 GFLOPs' or '2 GMACs'")[0])


def parse_params(value: object, what: str) -> int:
    return int(_parse(value, _PARAMS, what, "25e6 or '25M'")[0])


def parse_bytes(value: object, what: str) -> int:
    return int(_parse(value, _BYTES, what, "'64 MiB' or '64 MB'")[0])


def parse_seconds(value: object, what: str) -> float:
    return float(_parse(value, _SECONDS, what, "'30 s' or '5 ms'")[0])


def parse_latency(value: object, what: str) -> float:
    """Like `parse_seconds`, but rejects a bare number of 1 or more: it likely means ms, and would never fail."""
    amount, unit = _parse(value, _SECONDS, what, "'5 ms'")
    if not unit and amount >= 1:
        raise NnperfError(f"{what}: {value!r} is ambiguous without a unit. Write '{value} ms' or '{value} s'.")
    return float(amount)


def parse_rate(value: object, what: str) -> float:
    """Parses requests per second."""
    if not (rate := float(_parse(value, _RATES, what, "200 or '200/s'")[0])):
        raise NnperfError(f"{what}: {value!r} is zero. Write it like 200 or '200/s'.")
    return rate


def parse_tolerance(value: object, what: str) -> float | None:
    """Parses a tolerance to a fraction, or to None for "off"."""
    if isinstance(value, str) and value.strip().lower() == "off":
        return None
    amount, unit = _parse(value, _SHARES, what, "'5%', 0.05 or 'off'")
    if not unit and amount >= 1:
        raise NnperfError(f"{what}: {value!r} is ambiguous. Write '{value}%', or a fraction below 1 such as 0.05.")
    return float(amount)


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    index = 0
    while abs(value) >= 999.5 and index < len(units) - 1:
        value, index = value / step, index + 1
    is_integer = index == 0 and value == int(value)
    places = 0 if is_integer or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{places}f} {units[index]}".strip()


def format_count(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "G", "T", "P"))


def format_bytes(value: float) -> str:
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_seconds(value: float) -> str:
    return _scaled(round(value * 1e6, 2), 1000, ("us", "ms", "s"))


def format_rough_seconds(value: float) -> str:
    """Two digits, for a time that was measured only once or a few times."""
    return re.sub(r"\.?0+ ", " ", text) if "." in (text := format_seconds(float(f"{value:.2g}"))) else text


def format_rate(value: float) -> str:
    return f"{value:,.0f}/s" if value >= 99.95 else f"{value:.3g}/s"


def format_change(ratio: float, interval: Sequence[float] | None = None) -> str:
    """Formats a ratio as a percentage change, with its interval if given: 1.2 is "+20.0%"."""
    if interval:
        low, high = ((bound - 1) * 100 for bound in interval)
        return f"{format_change(ratio)} ({low:.1f}..{high:.1f})"
    return f"{(ratio - 1) * 100:+.1f}%".replace("-0.0%", "+0.0%")


def format_shape(shape: Sequence[int | str] | None) -> str:
    has_names = any(isinstance(size, str) and size != "?" for size in shape or ())
    return "?" if shape is None else (" x " if has_names else "x").join(map(str, shape)) or "scalar"


def bits_of(dtype: str) -> int:
    """The width of a dtype in bits, which is the first number in its name. A string counts as one pointer."""
    digits = re.search("[0-9]+", dtype)
    return int(digits[0]) if digits else {"bool": 8, "string": 64}.get(dtype, 0)


def some_of(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names if len(names) <= limit else [*names[:limit], "..."])


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def title_of(test: str, name: str | None) -> str:
    """The title of one model of a test: the test's id, then the model's name if it has one."""
    return test if name is None else f"{test} ({name})"
