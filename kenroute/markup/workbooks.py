"""The sheets of an Excel workbook, with each cell as it is shown."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from xml.etree.ElementTree import Element

from kenroute.markup.number_formats import EPOCH_1900, EPOCH_1904, shown_number, shown_text
from kenroute.markup.ooxml import ON, TAG_COST, Package, opened, properties, value
from kenroute.markup.rich_text import PLAIN, Look, look_of, spelt
from kenroute.telling import counted

MAX_CELLS = 10_000_000  # in one sheet: the rows that hold anything, times the columns that do
# Built-in formats that openpyxl's table lacks or has wrong: accounting, minutes, and East Asia's dates and times.
_FORMATS = {
    47: "mm:ss.0",
    44: '"$"0.00;"$"(0.00);"$"-',
    **dict.fromkeys((*range(27, 37), *range(50, 59)), "yyyy-mm-dd"),
    **dict.fromkeys((32, 33), "h:mm:ss"),
}
_CELL_COST = 10  # as many bytes of text take as long
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")


class Sheet:
    """Only what a sheet's XML holds, since its stated size is often wrong. Rows and columns count from 1."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows: dict[int, list[str]] = {}  # by number. No row or column is empty or hidden
        self.left_out: list[str] = []  # the reasons
        self.hidden: list[str] = []  # such as "3 hidden rows"
        self.drawn: list[Element] = []  # links to what floats above the cells


def read_sheets(data: bytes) -> Iterator[Sheet]:
    with opened(data, "an Excel workbook", "workbook") as package:
        yield from Workbook(package).sheets()


class Workbook:
    def __init__(self, package: Package) -> None:
        from openpyxl.styles.numbers import BUILTIN_FORMATS

        self._package, self._spend = package, package.spend
        self._epoch = EPOCH_1904 if value(package.root, "workbookPr", "date1904") in ON else EPOCH_1900
        # A program that cannot calculate stores 0 for each formula, and asks Excel to calculate on opening.
        self._no_results = ("", "0") if value(package.root, "calcPr", "fullCalcOnLoad") in ON else ("",)
        styles = package.related("styles")
        forms = BUILTIN_FORMATS | _FORMATS
        for form in styles.iterfind("numFmts/numFmt"):
            forms[int(form.attrib["numFmtId"])] = form.get("formatCode")
        fonts = {str(number): look_of(properties(font)) for number, font in enumerate(styles.iterfind("fonts/font"))}
        self._styles = {
            str(number): (forms.get(int(style.get("numFmtId", 0)), ""), fonts.get(style.get("fontId", ""), PLAIN))
            for number, style in enumerate(styles.iterfind("cellXfs/xf"))
        }
        self._strings = package.related("sharedStrings")
        self._texts: dict[tuple[object, ...], str] = {}  # a log repeats its prompts, which are spelt once

    def sheets(self) -> Iterator[Sheet]:
        for entry in self._package.root.iterfind("sheets/sheet"):
            sheet = Sheet(entry.get("name", ""))
            if entry.get("state", "visible") == "visible":
                self._read(sheet, entry.get("r:id", "?"))
            else:
                sheet.left_out.append("hidden")
            yield sheet

    def _read(self, sheet: Sheet, part: str) -> None:
        from openpyxl.utils.cell import column_index_from_string, range_boundaries

        cells: dict[int, dict[int, str]] = {}
        merged, hidden_rows, hidden_columns = [], set(), set[int]()
        number = unsaved = 0
        with self._package.surviving(part):
            for node in self._package.elements(part):
                if node.tag == "row":
                    number, column = int(node.get("r", number + 1)), 0
                    if node.get("hidden") in ON or node.get("ht") == "0":
                        hidden_rows.add(number)
                    for cell in node:
                        letters = cell.get("r", "").rstrip("0123456789")
                        column = column_index_from_string(letters) if letters else column + 1
                        if self._is_unsaved(cell):
                            unsaved += 1
                        elif text := self._shown(cell):
                            cells.setdefault(number, {})[column] = text
                    node.clear()
                elif node.tag == "col" and (node.get("hidden") in ON or node.get("width") == "0"):
                    span = range(int(node.attrib["min"]), int(node.attrib["max"]) + 1)
                    self._spend(len(span) * _CELL_COST)
                    hidden_columns.update(span)
                elif node.tag == "mergeCell":
                    merged.append(range_boundaries(node.get("ref")))
                elif node.tag in ("drawing", "oleObjects", "controls"):
                    sheet.drawn.append(node)
        sheet.left_out = self._package.notices()
        if unsaved:
            sheet.left_out.append(
                f"{counted(unsaved, 'formula')} with no stored result; open the file and save it again"
            )

        rows, columns = sorted(cells), sorted(set().union(*cells.values()))
        if len(rows) * len(columns) > MAX_CELLS:
            sheet.left_out = [f"it spans more than the limit of {MAX_CELLS:,} cells; split it"]
            return
        self._spend(len(rows) * len(columns) * _CELL_COST)
        for left, top, right, bottom in merged:
            text = cells.get(top or 1, {}).get(left or 1, "")
            across = dict.fromkeys(_within(columns, left, right), text)
            down = _within(rows, top, bottom)
            self._spend((len(down) + 1) * (len(across) + 1) * _CELL_COST)
            for number in down:
                cells[number].update(across)
        shown = [column for column in columns if column not in hidden_columns]
        for number in rows:
            row = [cells[number].get(column, "") for column in shown]
            self._spend(sum(map(len, row)) // 8)  # repeats share their memory
            if number not in hidden_rows and any(row):
                sheet.rows[number] = row
        hidden = {"hidden row": len(hidden_rows & cells.keys()), "hidden column": len(columns) - len(shown)}
        sheet.hidden = [counted(count, unit) for unit, count in hidden.items() if count]

    def _is_unsaved(self, cell: Element) -> bool:
        return cell.find("f") is not None and cell.get("t", "n") == "n" and cell.findtext("v", "") in self._no_results

    def _shown(self, cell: Element) -> str:
        form, look = self._styles.get(cell.get("s", "0"), ("", PLAIN))
        kind, text = cell.get("t", "n"), cell.findtext("v", "")
        if (string := cell.find("is")) is not None:
            return self._rich(string, form, look)
        if not text:
            return ""
        if kind == "s":
            return self._rich(self._strings[int(text)], form, look)
        if kind == "n":
            self._spend(len(form) ** 2 // 30)  # a long format is slow to apply
            with suppress(ValueError, ArithmeticError):  # such as NaN, which some programs write
                text = shown_number(float(text), form, self._epoch)
        elif kind == "d":  # Strict Open XML writes dates in ISO 8601
            from openpyxl.utils.datetime import from_ISO8601, to_excel

            text = shown_number(to_excel(from_ISO8601(text)), form)
        elif kind == "b":
            text = "TRUE" if text in ON else "FALSE"
        return text if look == PLAIN else spelt([(look, text)])

    def _rich(self, string: Element, form: str, look: Look) -> str:
        """A run with no formatting of its own has the cell's."""
        runs = [(look, string.findtext("t", ""))]
        for run in string.findall("r"):
            own = properties(run.find("rPr"))
            runs.append((look_of(own) if own else look, run.findtext("t", "")))
        self._spend(len(string) * TAG_COST)
        if (key := (form, *runs)) not in self._texts:
            self._spend(2 * sum(len(text) for _, text in runs))
            text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), spelt(runs).replace("_x000D_", ""))
            self._texts[key] = shown_text(text, form) if text.strip() else ""
        return self._texts[key]


def _within(numbers: list[int], first: int, last: int) -> list[int]:
    if not first:  # a range such as D:H names no rows
        return numbers
    return numbers[bisect_left(numbers, first) : bisect_right(numbers, last)]
