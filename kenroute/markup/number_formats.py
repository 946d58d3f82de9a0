"""A number as its format shows it in a sheet, but with no thousands separators, and dates in figures as ISO 8601."""

import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from functools import lru_cache

EPOCH_1900, EPOCH_1904 = datetime(1899, 12, 30), datetime(1904, 1, 1)
# Quoted or escaped text, a currency such as [$€-407], and padding.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^-\]]*)[^\]]*\]|[_*].')
# Literal letters and digits wait in a private plane of Unicode, where they are not taken for codes.
_MASK = {code: code + 0xF0000 for code in map(ord, "0123456789#?%,;@[]EYMDHSeymdhs.")}
_UNMASK = {masked: code for code, masked in _MASK.items()}
_CONDITION = re.compile(r"\[([<>=]+)(-?[\d.]+)\]")
_COLOUR = re.compile(r"\[(?![hms]+\])[^\]]*\]", re.I)  # or whatever else is in brackets, but for elapsed time
_FRACTION = re.compile(r"([0#?,]+[^0#?/]+)?[0#?]+/([#?]+|\d+)")
_FIGURES = re.compile(r"(?<![ymd])(?:(?:y+|mm?|dd?)[^\w:]+){2}(?:y+|mm?|dd?)(?![ymd])", re.I)
_TIME_CODE = re.compile(r"AM/PM|A/P|\[[hms]+\]|y+|m+|d+|h+|s+|\.0+", re.I)
_STRFTIME = {
    "yy": "%y",
    "yyyy": "%Y",
    "mmm": "%b",
    "mmmm": "%B",
    "mmmmm": "%b",
    "ddd": "%a",
    "dddd": "%A",
    "am/pm": "%p",
    "a/p": "%p",
}
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def shown_number(value: float, form: str, epoch: datetime = EPOCH_1900) -> str:
    section, signed = _section(value, _sections(form))
    number = Decimal(f"{abs(value):.15g}")  # the digits that a spreadsheet keeps
    if general := re.search("general|@", section, re.I):
        text = section.replace(general[0], f"{number:f}" if abs(number.adjusted()) < 20 else str(number))
    elif re.search("[ymdhs]", section, re.I):
        text = _moment(abs(value), section, epoch)
    elif fraction := _FRACTION.search(section):
        text = section.replace(fraction[0], _fraction(number, fraction[2], mixed=bool(fraction[1])))
    else:
        text = _decimal(number, section)
    text = text.translate(_UNMASK).strip()
    return f"-{text}" if value < 0 and signed and re.search("[1-9]", text) else text


def shown_text(text: str, form: str) -> str:
    sections = _sections(form)
    if len(sections) < 4 and "@" not in sections[-1]:
        return text
    return _COLOUR.sub("", sections[-1]).replace("@", text, 1).translate(_UNMASK)


@lru_cache(maxsize=1024)
def _sections(form: str) -> list[str]:
    form = form[:255] or "General"  # Excel's own limit
    return _LITERAL.sub(lambda literal: "".join(literal.groups("")).translate(_MASK), form).split(";")


def _section(value: float, sections: list[str]) -> tuple[str, bool]:
    """The first section whose condition holds, and whether a minus sign is still needed."""
    usual = ("[>0]" if len(sections) > 2 else "[>=0]", "[<0]", "") if len(sections) > 1 else ("",)
    for section, default in zip(sections, usual, strict=False):
        condition = _CONDITION.search(section + default)
        if not condition:
            break
        limit = float(condition[2])
        if ("=" if value == limit else "<" if value < limit else ">") in condition[1]:
            break
    else:
        if _CONDITION.search(section):
            return "General", True
    plain = _COLOUR.sub("", section)
    if len(sections) == 1:
        return plain, True
    # A section for negative numbers brings its own sign, unless it leaves that to red ink or to a condition.
    return plain, bool(_COLOUR.search(sections[0] + section)) and not re.search("[-−(▼]", plain)


def _decimal(number: Decimal, section: str) -> str:
    thousands = sum(map(len, re.findall(r"(?<=[0#?]),+(?![0#?,])", section)))
    number = number.scaleb(2 * section.count("%") - 3 * thousands)
    section, *scientific = re.split(r"E[-+]", section.replace(",", ""), maxsplit=1, flags=re.I)
    whole, point, part = section.partition(".")
    decimals = len(re.findall("[0#?]", part))
    exponent = ""
    if scientific:
        step = len(re.findall("[0#?]", whole)) or 1  # 3 in an engineer's format
        power = Decimal(f"{number:.{decimals + step - 1}e}").adjusted() // step * step if number else 0
        number = number.scaleb(-power)
        exponent = ("E-" if power < 0 else "E+") + _filled(scientific[0], str(abs(power)))
    digits = f"{number.scaleb(decimals).to_integral_value(ROUND_HALF_UP):f}".zfill(decimals + 1)
    cut = len(digits) - decimals
    part = _filled(part[::-1], digits[cut:][::-1])[::-1]  # optional zeros fall away at the far end
    if point:
        whole = re.sub("[#?]$|(?<![0#?])$", "0", whole)
    return _filled(whole, digits[:cut]) + (point if part[:1].isdigit() else "") + part + exponent


def _filled(pattern: str, digits: str) -> str:
    """The digits in the pattern's places, from the right. Those left over go to its first place."""
    first, *between = re.split("[0#?]", pattern)
    if not between:
        return first
    needed = len(re.findall("[0#?]", pattern.partition("0")[2])) + ("0" in pattern)
    digits = digits.lstrip("0").zfill(needed).rjust(len(between))
    extra = len(digits) - len(between)
    placed = (digit.strip() + text for digit, text in zip(digits[extra:], between, strict=True))
    return first + digits[:extra] + "".join(placed)


def _fraction(number: Decimal, below: str, mixed: bool) -> str:
    if below.strip("0#?"):
        denominator = int(below)
    else:
        denominator = Fraction(number).limit_denominator(10 ** len(below) - 1).denominator
    numerator = int(number * denominator + Decimal("0.5"))
    if not mixed:
        return f"{numerator}/{denominator}"
    whole, rest = divmod(numerator, denominator)
    return f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)


def _moment(days: float, section: str, epoch: datetime) -> str:
    seconds = round(days * 86400, 3 if ".0" in section else 0)
    if days > 2_900_000:  # past the year 9999
        return f"{days:.15g}"
    # Excel counts a 29 February 1900, which never was.
    moment = epoch + timedelta(days=epoch == EPOCH_1900 and days < 60, seconds=seconds)
    section = re.sub("g*e+", "yyyy", section)  # the year of a Japanese era
    section = _FIGURES.sub("yyyy-mm-dd", section.replace(".".translate(_MASK), "."))
    hour = (moment.hour % 12 or 12) if re.search("AM/PM|A/P", section, re.I) else moment.hour

    def field(found: re.Match[str]) -> str:
        code = found[0].lower()
        if code in _STRFTIME:
            return moment.strftime(_STRFTIME[code])
        if code[0] == "[":
            return str(int(seconds // _SECONDS[code[1]])).zfill(len(code) - 2)
        if code[0] == ".":
            return f".{moment.microsecond:06}"[: len(code)]
        is_minute = re.search(r"h[^ymds]*$", section[: found.start()], re.I)
        is_minute = is_minute or re.match(r"[^ymdh]*s", section[found.end() :], re.I)
        fields = {"y": moment.year, "m": moment.minute if is_minute else moment.month, "d": moment.day, "h": hour}
        return str(fields.get(code[0], moment.second)).zfill(min(len(code), 2))

    return _TIME_CODE.sub(field, section)
