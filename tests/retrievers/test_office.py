"""The files in saved/ were written by LibreOffice 7.4."""

import io
from pathlib import Path

import docx
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pypdf import PdfWriter
from pypdf.generic import (
    ArrayObject,
    DictionaryObject,
    NameObject,
    NumberObject,
    RectangleObject,
    StreamObject,
    TextStringObject,
)

from kenroute.markup import ooxml
from tests.support.office_files import saved

SAVED = Path(__file__).parent / "saved"


def named(**entries):
    pairs = entries.items()
    return DictionaryObject({NameObject(f"/{k}"): NameObject(v) if type(v) is str else v for k, v in pairs})


def pdf(*pages, fields=(), **encryption):
    """Each line of a page stands 30 points below the last, and each field beside the line of its number."""
    writer, file = PdfWriter(), io.BytesIO()
    for text in pages:
        page, stream = writer.add_blank_page(400, 300), StreamObject()
        page[NameObject("/Resources")] = named(Font=named(F=named(Type="/Font", Subtype="/Type1", BaseFont="/Courier")))
        lines = " 0 -30 Td ".join(f"({line}) Tj" for line in text.split("\n"))
        stream.set_data(f"BT /F 12 Tf 20 200 Td {lines} ET".encode())
        page.replace_contents(stream)
    for number, field in enumerate(fields):
        box = RectangleObject([150, 195 - 30 * number, 300, 213 - 30 * number])
        writer.add_annotation(0, named(Subtype="/Widget", T=TextStringObject(f"f{number}"), Rect=box, **field))
    if fields:
        writer.root_object[NameObject("/AcroForm")] = named(Fields=ArrayObject(writer.pages[0]["/Annots"]))
    if encryption:
        writer.encrypt(**encryption)
    writer.write(file)
    return file.getvalue()


def test_pdf_keeps_its_pages_and_names_those_without_text(read):
    sections, skipped = read("a.pdf", pdf("First page.", "", "Third page."))
    assert [(s.page, s.text) for s in sections] == [(1, "First page."), (3, "Third page.")]
    assert [name for name, _ in skipped] == ["a.pdf, page 2"]


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-128", "AES-256"])
def test_a_pdf_that_only_restricts_editing_is_read(read, algorithm):
    [section], _ = read("a.pdf", pdf("Three years.", user_password="", owner_password="x", algorithm=algorithm))
    assert section.text == "Three years."


def test_a_scanned_or_locked_pdf_is_named(read):
    assert "OCR" in read("a.pdf", pdf(""))[1][0][1]
    assert "password" in read("a.pdf", pdf("Secret.", user_password="p"))[1][0][1]


def test_a_forms_values_stand_beside_their_labels(read):
    text = TextStringObject
    fields = [
        {"FT": "/Tx", "V": text("Ada Example")},
        {"FT": "/Ch", "V": text("l"), "Opt": ArrayObject([ArrayObject([text("l"), text("Laptop")])])},
        {"FT": "/Btn", "V": "/Yes", "AS": "/Yes"},
        {"FT": "/Btn", "V": "/Off", "AS": "/Off"},
        {"FT": "/Tx", "V": text("secret"), "F": NumberObject(2)},  # hidden
    ]
    [section], _ = read("a.pdf", pdf("Borrower:\nItem:\nInsured:\nUrgent:\nRemarks:", fields=fields))
    assert section.text == "Borrower: Ada Example\nItem: Laptop\nInsured: [checked]\nUrgent: [not checked]\nRemarks:"


@pytest.mark.parametrize("name", ["lease.docx", "lease.pdf"])
def test_a_saved_document_keeps_its_headings_numbers_and_rows(read, name):
    sections, skipped = read(name, (SAVED / name).read_bytes())
    rent = next(section for section in sections if "€940" in section.text)
    assert rent.title.endswith("Lease of 4 Mill Street > Rent") and "2. Late payment costs €25." in rent.text
    assert [section.text for section in sections if section.title.endswith("Fees")][:3] == [
        "Service: Parking | Monthly: 40 | Yearly: 440",
        "Service: Storage | Monthly: 15 | Yearly: 165",
        "Service: Laundry | Monthly: 12 | Yearly: 130",
    ]
    assert any("Heating is included." in section.text for section in sections) and skipped == []


def test_word_reads_tracked_insertions_and_not_deletions_or_hidden_text(read):
    document = docx.Document()
    paragraph = document.add_paragraph("The rent is ")
    paragraph.add_run("secret").font.hidden = True
    paragraph._p.append(parse_xml(f"<w:del {nsdecls('w')}><w:r><w:delText>900</w:delText></w:r></w:del>"))
    paragraph._p.append(parse_xml(f"<w:ins {nsdecls('w')}><w:r><w:t>940</w:t></w:r></w:ins>"))
    assert [section.text for section in read("a.docx", saved(document))[0]] == ["The rent is 940"]


def test_an_office_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(ooxml, "MAX_UNPACKED_BYTES", 1000)
    sections, [(_, why)] = read("a.docx", (SAVED / "lease.docx").read_bytes())
    assert sections == [] and "unpacks to more than the limit" in why


def test_a_saved_workbook_reads_as_it_is_shown(read):
    """It also has a hidden row, column and sheet."""
    rows, skipped = read("a.xlsx", (SAVED / "orders.xlsx").read_bytes())
    assert [row.text for row in rows] == [
        "Order: 00101 | Date: 2027-05-14 | Price: €12.50 | Count: 3 | Total: 37.50 € | Discount: 5%",
        "Order: 00102 | Date: 2027-05-15 | Price: €1200.00 | Count: 2 | Total: 2400.00 € | Discount: 10%",
    ]
    assert rows[0].shown.startswith("[a.xlsx, sheet Orders] Orders of 2027: Order: 00101")
    assert skipped == [("a.xlsx, sheet Scratch", "hidden")]


@pytest.mark.parametrize(
    "value, form, shown", [(12.5, "0", "13"), (2.675, "0.00", "2.68"), (-0.125, "0.00", "-0.13"), (0.145, "0%", "15%")]
)
def test_a_cell_is_rounded_as_excel_shows_it(read, value, form, shown):
    book = openpyxl.Workbook()
    book.active.append(["Item", "Count", "Price"])
    book.active.append(["Tea", 2, value])
    book.active["C2"].number_format = form
    assert read("a.xlsx", saved(book))[0][0].text == f"Item: Tea | Count: 2 | Price: {shown}"


def test_a_formula_with_no_stored_result_is_named(read):
    book = openpyxl.Workbook()
    book.active.append(["Count", "Double"])
    book.active.append([2, "=A2*2"])
    [row], [(_, why)] = read("a.xlsx", saved(book))
    assert row.text == "Count: 2" and "1 formula with no stored result" in why


def test_slides_keep_their_numbers_titles_tables_and_notes(read):
    deck = pptx.Presentation()
    first, hidden, third = (deck.slides.add_slide(deck.slide_layouts[1]) for _ in range(3))
    first.shapes.title.text, first.placeholders[1].text = "Plan", "Beta in March"
    first.notes_slide.notes_text_frame.text = "Mention the list."
    hidden.shapes.title.text = "secret"
    hidden.element.set("show", "0")
    third.shapes.title.text = "Prices"
    cells = third.shapes.add_table(2, 2, 0, 0, 100, 100).table.iter_cells()
    for cell, text in zip(cells, ["Plan", "Price", "Team", "29"], strict=True):
        cell.text = text
    sections, skipped = read("a.pptx", saved(deck))
    assert [section.shown for section in sections] == [
        "[a.pptx, slide 1] Plan: Beta in March",
        "[a.pptx, slide 1] Plan > Notes: Mention the list.",
        "[a.pptx, slide 3] Prices: Plan: Team | Price: 29",
    ]
    assert skipped == [("a.pptx, slide 2", "hidden")]
