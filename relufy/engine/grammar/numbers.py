"""Builds Lark terminals for bounded JSON numbers.

llguidance's own ranges use 64-bit floats, which changes large integers, and they do not allow exponents, so `1e-3`
would be truncated to `1`. Here a bound is compared digit by digit, combining regexes with `&` (and) and `~` (not).
"""

from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

MAX_DIGITS = 80  # The size of a bound's terminal is quadratic in its number of significant digits.
INTEGER = r"/-?(0|[1-9][0-9]*)/"
NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?/"
# In a bounded number, an exponent must follow a single leading digit and is too small to overflow a float.
_BOUNDED_NUMBER = r"/-?((0|[1-9][0-9]*)(\.[0-9]+)?|[1-9](\.[0-9]+)?[eE][+-]?0?[0-9]{1,2})/"
_UNSIGNED = r"/[0-9].*/"


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool


def exact(number: float) -> Decimal:
    """Return the decimal number as it was written, not the nearest binary fraction."""
    return Decimal(str(number))


def spellings(number: float) -> list[str]:
    """Return the common ways to write a numeric constant."""
    value = exact(number)
    forms = [str(number), f"{value:f}", *([str(int(value))] if value == int(value) else [])]
    return list(dict.fromkeys([*forms, str(number).replace("e-0", "e-")]))


def within(lower: Bound | None, upper: Bound | None, integer: bool) -> str:
    terms = [INTEGER if integer else _BOUNDED_NUMBER if lower or upper else NUMBER]
    if lower:
        terms.append(_above(lower.value, inclusive=not lower.exclusive))
        if lower.value >= 0:  # Otherwise a model that prefers a negative number would write -0.
            terms.append(_UNSIGNED)
    if upper:
        terms.append(f"~{_above(upper.value, inclusive=upper.exclusive)}")
    return " & ".join(terms)


def _above(bound: Decimal, inclusive: bool) -> str:
    if bound > 0 or (bound == 0 and not inclusive):
        return _magnitude_above(bound.copy_abs(), inclusive)
    return f'({_UNSIGNED} | "-" ~{_magnitude_above(bound.copy_abs(), not inclusive)})'


def _magnitude_above(bound: Decimal, inclusive: bool) -> str:
    if not bound:
        return _UNSIGNED if inclusive else r"/[0.]*[1-9].*/"
    power = bound.adjusted()
    digits = "".join(map(str, bound.as_tuple().digits)).rstrip("0")
    higher = _exponents(range(max(power + 1, -99), 100))
    forms = [
        _decimal_above(digits, power, inclusive),
        f"({_decimal_above(digits, 0, inclusive)})[eE]{_sign(power)}0*{abs(power)}",
    ]
    if higher:
        forms.append(f"[0-9.]+[eE]({higher})")
    return f"/{'|'.join(forms)}/"


def _exponents(powers: range) -> str:
    decades = groupby(powers, key=lambda power: f"{_sign(power)}0*{abs(power) // 10 or ''}")
    return "|".join(f"{start}[{''.join(str(abs(power) % 10) for power in decade)}]" for start, decade in decades)


def _sign(power: int) -> str:
    return "-" if power < 0 else "[+]?" if power else "[+-]?"


def _decimal_above(digits: str, power: int, inclusive: bool) -> str:
    """Return a regex for numbers without an exponent above a bound whose first digit has the weight 10 ** `power`."""
    fraction = r"(\.[0-9]+)?"
    width = max(power + 1, 1)

    def starting_with(start: list[str]) -> str:
        """Return a regex for numbers that have `width` digits before the point and begin with `start`."""
        if len(start) <= width:
            return f"{''.join(start)}[0-9]{{{width - len(start)}}}{fraction}"
        return rf"{''.join(start[:width])}\.{''.join(start[width:])}[0-9]*"

    same = [*"0" * max(-power, 0), *digits]
    forms = [f"[0-9]{{{width + 1},}}{fraction}"]
    forms += [starting_with([*same[:at], f"[{int(each) + 1}-9]"]) for at, each in enumerate(same) if each != "9"]
    if inclusive:
        return "|".join([*forms, starting_with(same)])
    whole = "".join(same[:width])
    after = "".join(same[width:])
    forms += [rf"{whole.ljust(width, '0')}\.{after}0*[1-9][0-9]*"]
    if len(same) < width:  # The bound ends in zeros, any of which may be exceeded.
        forms += [
            f"{whole}0{{{at - len(same)}}}[1-9][0-9]{{{width - at - 1}}}{fraction}" for at in range(len(same), width)
        ]
    return "|".join(forms)
