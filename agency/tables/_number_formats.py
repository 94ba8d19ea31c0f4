"""What a workbook's number means, given its cell's format.

A date, a percentage, a currency, a unit and an id's zeros are kept. Rounding and the separators of thousands
are not, so that a prompt has the whole value, and does not change when someone restyles the sheet.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from itertools import takewhile

from agency.tables._cells import FormattedFloat, FormattedInt, NumericId

MOST_DIGITS = 15  # What a spreadsheet keeps of a number.

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|.', re.DOTALL | re.IGNORECASE)
_DIGITS = ("0", "#", "?", ".", ",")


@dataclass(frozen=True)
class _Format:
    before: str = ""
    after: str = ""
    decimals: int = 0
    is_percent: bool = False
    id_parts: tuple[str | None, ...] = ()  # The texts of an id such as 000-0000, with None for each digit.


def number_cell(number: int | float, number_format: str, epoch: datetime) -> object:
    """Return a cell's number as a date, a time, a duration, a `NumericId` or a `FormattedNumber`."""
    if (kind := _kind_of_time(number_format)) is not None:
        from openpyxl.utils.datetime import from_excel

        with suppress(OverflowError, ValueError):
            is_sum_of_times = kind == "time" and 1 <= number < 1000  # A larger number has a date in it.
            moment = from_excel(number, epoch, timedelta=kind == "duration" or is_sum_of_times)
            is_day = kind == "date" and isinstance(moment, datetime) and moment.time() == time()
            return moment.date() if is_day else moment
    form = _parse(number_format)
    shown = Decimal(number if isinstance(number, int) else f"{number:.{MOST_DIGITS}g}")
    if not shown.is_finite():
        return number
    is_whole = shown == shown.to_integral_value()
    if form.id_parts and is_whole and shown >= 0:
        return _numeric_id(int(shown), form.id_parts, number_format)
    size = shown.copy_abs().scaleb(2) if form.is_percent else shown.copy_abs()
    text = f"{size:f}" if abs(size.adjusted()) < 30 else f"{size:e}"
    if not is_whole and not form.is_percent and (form.before or form.after):
        text += "0" * (form.decimals - len(text.partition(".")[2]))  # An amount of money: $1.50.
    text = "-" * (shown < 0) + form.before + text + form.after
    if number_format == "General" and text == repr(number):
        return number
    return (FormattedInt(number) if isinstance(number, int) else FormattedFloat(number)).with_text(
        text, number_format
    )


@lru_cache(maxsize=1024)
def _kind_of_time(number_format: str) -> str | None:
    from openpyxl.styles.numbers import is_datetime, is_timedelta_format

    return "duration" if is_timedelta_format(number_format) else is_datetime(number_format.lower())


@lru_cache(maxsize=1024)
def _parse(number_format: str) -> _Format:
    tokens = _TOKEN.findall(number_format)
    if ";" in tokens:  # The parts are for positive numbers, negative numbers, zero and texts.
        end = tokens.index(";")
        tokens, negative = tokens[:end], list(takewhile(lambda token: token != ";", tokens[end + 1 :]))
        if _letters(negative) not in ("", _letters(tokens)):
            return _Format()  # A word stands for the sign, as in "5 Cr" and "5 Dr".
    places = [place for place, token in enumerate(tokens) if token in _DIGITS or token.lower() == "general"]
    has_condition = any(token.startswith(("[<", "[>", "[=")) for token in tokens)
    if not places or has_condition or tokens[places[-1]] == "," or {"E", "e", "/"} & set(tokens):
        return _Format()  # It may show the number in thousands, with an exponent or as a fraction.
    digits = "".join(tokens[place] for place in places)
    if len(digits) > 1 and set(digits) == {"0"} and "%" not in tokens:
        return _Format(id_parts=tuple(None if token == "0" else _literal(token) for token in tokens))
    return _Format(
        before="".join(map(_literal, tokens[: places[0]])).lstrip().removeprefix("+"),
        after="".join(map(_literal, tokens[places[-1] + 1 :])).rstrip(),
        decimals=digits.partition(".")[2].count("0"),
        is_percent="%" in tokens,
    )


def _literal(token: str) -> str:
    """Return what a part of a format shows. Colours and padding show nothing."""
    if token.startswith("[$"):  # A currency and its locale: [$€-407].
        return token[2:-1].partition("-")[0]
    return "" if token[0] in "[_*" else token.strip('"').removeprefix("\\")


def _letters(tokens: list[str]) -> str:
    return "".join(filter(str.isalpha, "".join(map(_literal, tokens))))


def _numeric_id(number: int, parts: tuple[str | None, ...], number_format: str) -> NumericId:
    digits = str(number).zfill(parts.count(None))
    first = len(digits) - parts.count(None) + 1  # The first place takes the digits that have no place.
    pieces = iter([digits[:first], *digits[first:]])
    numeric_id = NumericId("".join(next(pieces) if part is None else part for part in parts).strip())
    numeric_id.number, numeric_id.number_format = number, number_format
    return numeric_id
