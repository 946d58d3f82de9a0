import datetime

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from kenroute.errors import InputError
from kenroute.markup.number_formats import shown_number, shown_text
from kenroute.markup.workbooks import read_sheets
from tests.support.office_files import edited, saved

SHEET = "xl/worksheets/sheet1.xml"
MAY_14 = 46521  # of 2027, a Friday


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def rows_of(book):
    return list(next(read_sheets(book if isinstance(book, bytes) else saved(book))).rows.values())


@pytest.mark.parametrize(
    "number, form, shown",
    [
        (0.25, "0%", "25%"),
        (7, "000", "007"),
        (2 / 3, "0.00", "0.67"),
        (0.1 + 0.2, "General", "0.3"),
        (-0.00001, "General", "-0.00001"),
        (5, 'General" days"', "5 days"),
        (1.5, "0.0##", "1.5"),
        (0.5, "#.##", "0.5"),
        (0.05, ".00", "0.05"),
        (-0.001, "0.00", "0.00"),
        (5, '0"%"', "5%"),
        (12, '0.0 "m/s; est."', "12.0 m/s; est."),
        (-1234.5, "[$€-407]#,##0.00", "-€1234.50"),
        (-1234.5, "#,##0.00_);(#,##0.00)", "(1234.50)"),
        (-3, "0.0;[Red]0.0", "-3.0"),
        (-3, '0" credit";0" debit"', "3 debit"),
        (0, '0;-0;"none"', "none"),
        (1, '"yes";;"no"', "yes"),
        (5, ";;;", ""),
        (5, '[=1]"yes";[=0]"no"', "5"),
        (1_250_000, '0.0,,"M"', "1.3M"),
        (2500, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "2.5K"),
        (-25, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "-25"),
        (2025550123, "[<=9999999]###-####;(###) ###-####", "(202) 555-0123"),
        (12345678, "000-00-0000", "012-34-5678"),
        (42, '"INV-2027-"0000', "INV-2027-0042"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.00009999, "0.0E+00", "1.0E-04"),
        (12345, "##0.0E+0", "12.3E+3"),
        (1.75, "# ?/?", "1 3/4"),
        (0.5, "# ?/8", "4/8"),
        (1.5, "?/?", "3/2"),
        (MAY_14, "m/d/yy", "2027-05-14"),
        (MAY_14 + 0.6, "dd\\.mm\\.yyyy", "2027-05-14"),
        (MAY_14 + 0.5, "m/d/yy h:mm", "2027-05-14 12:00"),
        (MAY_14, "[$-409]dddd, mmmm d, yyyy", "Friday, May 14, 2027"),
        (MAY_14, '[$-411]ggge"年"m"月"d"日"', "2027年5月14日"),
        (MAY_14, "mmm yyyy", "May 2027"),
        (0.5625, "h:mm AM/PM", "1:30 PM"),
        (1.5208333333, "[h]:mm", "36:30"),
        (83.5 / 86400, "mm:ss.0", "01:23.5"),
        (1e9, "yyyy-mm-dd", "1000000000"),
    ],
)
def test_a_number_is_read_as_its_format_shows_it(number, form, shown):
    assert shown_number(number, form) == shown


def test_text_has_a_format_too():
    assert [shown_text("7", form) for form in ("0.00", "@", '"Room "@', ";;;")] == ["7", "7", "Room 7", ""]


@pytest.mark.parametrize("iso_dates, epoch", [(False, (1899, 12, 30)), (False, (1904, 1, 1)), (True, (1899, 12, 30))])
def test_each_kind_of_cell(iso_dates, epoch):
    book = workbook([" a\nb", 1.5, True, "#N/A", datetime.date(2027, 5, 14), datetime.time(9, 30), "1.10"])
    book.iso_dates, book.epoch = iso_dates, datetime.datetime(*epoch)
    assert rows_of(book) == [[" a\nb", "1.5", "TRUE", "#N/A", "2027-05-14", "9:30:00", "1.10"]]


def test_formatting_that_changes_the_meaning():
    book = workbook([CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "6")), 40, "ü"])
    book.active["B1"].font, book.active["C1"].font = Font(strike=True), Font(name="Wingdings")
    assert rows_of(book) == [["10⁶", "[struck out: 40]", "✓"]]


def test_a_stale_dimension_drops_nothing():
    data = edited(saved(workbook(*[[n, "x"] for n in range(100)])), SHEET, 'ref="A1:B100"', 'ref="A1:A10"')
    assert rows_of(data) == [[str(n), "x"] for n in range(100)]


def test_far_cells_and_huge_merges_cost_nothing():
    book = workbook(["a", "b", None, "note"], ["c", "d"])
    book.active["XFD1048576"].number_format = "0.00"
    book.active["XFC1048575"] = "far"
    merge = '</sheetData><mergeCells><mergeCell ref="D1:H1048576"/></mergeCells>'
    [sheet] = read_sheets(edited(saved(book), SHEET, "</sheetData>", merge))
    assert sheet.rows == {1: ["a", "b", "note", ""], 2: ["c", "d", "note", ""], 1048575: ["", "", "note", "far"]}


def test_what_is_hidden_is_counted():
    book = workbook(["a", "secret"], ["secret"], ["b"])
    book.active.row_dimensions[2].hidden = book.active.column_dimensions["B"].hidden = True
    book.create_sheet("Scratch").sheet_state = "veryHidden"
    shown, scratch = read_sheets(saved(book))
    assert (shown.rows, shown.hidden) == ({1: ["a"], 3: ["b"]}, ["1 hidden row", "1 hidden column"])
    assert (scratch.rows, scratch.left_out) == ({}, ["hidden"])


def test_the_zero_that_stands_in_for_a_formulas_result_is_not_read():
    data = edited(saved(workbook([2, "=A1*2"])), SHEET, "<v ?/>|<v></v>", "<v>0</v>")
    [sheet] = read_sheets(data)
    assert sheet.rows == {1: ["2"]} and "1 formula with no stored result" in sheet.left_out[0]
    assert rows_of(edited(data, "xl/workbook.xml", 'fullCalcOnLoad="1"', "")) == [["2", "0"]]


def test_a_damaged_sheet_is_named_and_the_rest_is_kept():
    book = workbook(["a"], ["b"])
    book.create_sheet().append(["c"])
    first, second = read_sheets(edited(saved(book), SHEET, '<row r="2"', "<<"))
    assert first.rows == {1: ["a"]} and SHEET in first.left_out[0]
    assert (second.rows, second.left_out) == ({1: ["c"]}, [])


def test_a_number_that_is_none_costs_no_other_cell():
    assert rows_of(edited(saved(workbook([77], [5])), SHEET, "<v>77</v>", "<v>n/a</v>")) == [["n/a"], ["5"]]


def test_a_log_may_repeat_a_long_prompt():
    book = workbook(*[["Be brief. " * 2000, n] for n in range(1000)])
    assert len(rows_of(book)) == 1000


def test_a_sheet_past_the_limit_costs_no_other(monkeypatch):
    monkeypatch.setattr("kenroute.markup.workbooks.MAX_CELLS", 3)
    book = workbook(["a", "b"], ["c"])
    book.create_sheet().append(["d"])
    large, small = read_sheets(saved(book))
    assert (large.rows, small.rows) == ({}, {1: ["d"]}) and "limit of 3 cells" in large.left_out[0]


def test_a_small_file_that_unfolds_too_far_is_refused():
    data = edited(saved(workbook(["a"])), SHEET, "</sheetData>", "<row/>" * 1_000_000 + "</sheetData>")
    with pytest.raises(InputError, match="200 times its size"):
        rows_of(data)
