import io

import docx
import openpyxl
import pptx
import pytest
import xlsxwriter
from docx.oxml.ns import nsdecls
from pptx.chart.data import CategoryChartData, XyChartData
from pptx.enum.chart import XL_CHART_TYPE

from tests.support.office_files import edited, saved

BODY, SLIDE = "word/document.xml", "ppt/slides/slide1.xml"
LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
UP, DOWN = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
EMPTY = saved(docx.Document())


def r(text, look=""):
    return f"<w:r><w:rPr>{look}</w:rPr><w:t>{text}</w:t></w:r>"


def p(*runs):
    return f"<w:p>{''.join(run if run[0] == '<' else r(run) for run in runs)}</w:p>"


def m(tag, *children):
    inside = "".join(child if child[0] == "<" else f"<m:r><m:t>{child}</m:t></m:r>" for child in children)
    return f"<m:{tag}>{inside}</m:{tag}>"


def tbl(*rows):
    cells = ("".join(f"<w:tc>{cell if cell[0] == '<' else p(cell)}</w:tc>" for cell in row) for row in rows)
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"


def word(*body):
    return edited(EMPTY, BODY, "<w:body>", f"<w:body>{''.join(body)}")


def deck():
    slides = pptx.Presentation()
    slide = slides.slides.add_slide(slides.slide_layouts[1])
    slide.shapes.title.text, slide.placeholders[1].text = "Plan", "Body"
    return slides, slide


def texts(read, name, data):
    sections, skipped = read(name, data)
    assert skipped == []
    return [" ".join(section.text.split()) for section in sections]


def field(data):
    return f"<w:r><w:fldChar><w:ffData>{data}</w:ffData></w:fldChar></w:r><w:r><w:instrText>FORM</w:instrText></w:r>"


@pytest.mark.parametrize(
    "runs, shown",
    [
        (["rated for 10", r("6", UP), " cycles"], "rated for 10⁶ cycles"),
        (["H", r("2", DOWN), "O at 10", r("0.", UP), r("5", UP + "<w:b/>")], "H₂O at 10^(0.5)"),
        ([r("$4", "<w:strike/>"), r("0", "<w:dstrike/>"), r(" $30", '<w:strike w:val="0"/>')], "[struck out: $40] $30"),
        (["10", r("6", '<w:position w:val="8"/>'), r(" cycles", '<w:position w:val="2"/>')], "10⁶ cycles"),
        (["5 ", r("m", '<w:rFonts w:ascii="Symbol"/>'), "g"], "5 μg"),
        (['<w:r><w:sym w:font="Symbol" w:char="F0B3"/></w:r>', "5"], "≥5"),
        (['<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', " Insured"], "☑ Insured"),
        (["Pets ", field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>')], "Pets [checked]"),
        (["Pets ", field('<w:checkBox><w:default w:val="0"/></w:checkBox>')], "Pets [not checked]"),
        ([field('<w:ddList><w:result w:val="1"/><w:listEntry w:val="A"/><w:listEntry w:val="B"/></w:ddList>')], "B"),
        ([f"<w:sdt><w:sdtContent>{r('Ada')}</w:sdtContent></w:sdt>"], "Ada"),
        ([r("10", f"<w:rPrChange><w:rPr>{UP}<w:vanish/></w:rPr></w:rPrChange>")], "10"),
        (["Cut to ", m("oMath", "L=37d"), " long"], "Cut to L=37d long"),
        ([m("oMath", m("f", m("num", "a+b"), m("den", m("sSup", m("e", "𝑥"), m("sup", "2")))))], "(a+b)/(x²)"),
        ([m("oMath", m("rad", m("deg", "3"), m("e", m("d", m("e", "a"), m("e", "b")))))], "³√((a|b))"),
        ([m("oMath", m("nary", m("naryPr", '<m:chr m:val="∑"/>'), m("sub", "i"), m("e", "x")))], "∑_(i) x"),
        (["Rent is due.", f"<w:r><w:pict><w:txbxContent>{p('Boxed')}</w:txbxContent></w:pict></w:r>"], None),
    ],
)
def test_word_text_means_what_it_shows(read, runs, shown):
    assert texts(read, "a.docx", word(p(*runs))) == [shown or "Rent is due. Boxed"]


def test_a_style_can_raise_or_hide_text(read):
    styles = f"""<w:style w:styleId="Up"><w:basedOn w:val="Up"/><w:rPr>{UP}</w:rPr></w:style>
        <w:style w:styleId="Gone"><w:rPr><w:vanish/></w:rPr></w:style>
        <w:style w:styleId="Mark"><w:name w:val="footnote reference"/><w:rPr>{UP}</w:rPr></w:style></w:styles>"""
    data = word(
        p("10", r("6", '<w:rStyle w:val="Up"/>'), " or 20", r("1", '<w:rStyle w:val="Mark"/>')),
        p('<w:pPr><w:pStyle w:val="Gone"/></w:pPr>', "secret"),
    )
    assert texts(read, "a.docx", edited(data, "word/styles.xml", "</w:styles>", styles)) == ["10⁶ or 20[1]"]


def test_clause_numbers(read):
    levels = [("decimal", "%1."), ("decimalZero", "%1.%2"), ("lowerRoman", "(%3)")]
    definition = "".join(
        f'<w:lvl w:ilvl="{at}"><w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for at, (form, text) in enumerate(levels)
    )
    lists = f"""<w:abstractNum w:abstractNumId="90">{definition}</w:abstractNum>
        <w:num w:numId="91"><w:abstractNumId w:val="90"/></w:num>
        <w:num w:numId="92"><w:abstractNumId w:val="90"/>
        <w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride></w:num></w:numbering>"""

    def item(text, depth=0, name=91):
        return p(f'<w:pPr><w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{name}"/></w:numPr></w:pPr>', text)

    body = [item("a"), item("b", 1), item("c", 2), item(" "), tbl([item("d"), "e"]), item("f", 1), item("g", 0, 92)]
    data = edited(word(*body, item("h")), "word/numbering.xml", "</w:numbering>", lists)
    assert texts(read, "a.docx", data) == ["1. a 1.01 b (i) c", "3. d: e", "3.01 f 7. g 8. h"]


def test_a_footnote_stands_where_its_mark_is(read):
    notes = f'<w:footnotes {nsdecls("w")}><w:footnote w:id="2">{p("Before tax.")}</w:footnote></w:footnotes>'
    mark = f'<w:r><w:rPr>{UP}</w:rPr><w:footnoteReference w:id="2"/></w:r>'
    data = edited(word(p("€9 a m", r("2", UP), mark)), "word/webSettings.xml", "(?s).+", notes)
    data = edited(data, "word/_rels/document.xml.rels", '/webSettings"', '/footnotes"')
    assert texts(read, "a.docx", data) == ["€9 a m² [Before tax.]"]


def test_merged_nested_and_indented_tables(read):
    table = tbl(
        ["City", "Hotel", "Taxi"],
        ["Lyon", '<w:tcPr><w:gridSpan w:val="2"/></w:tcPr>' + p("90")],
        ["<w:tcPr><w:vMerge/></w:tcPr>", "150", tbl(["Day", "30"], ["Night", "45"])],
    )
    indented = '<w:tr><w:trPr><w:gridBefore w:val="2"/></w:trPr><w:tc>' + p("5") + "</w:tc></w:tr></w:tbl>"
    assert texts(read, "a.docx", word(table.removesuffix("</w:tbl>") + indented)) == [
        "City: Lyon | Hotel: 90 | Taxi: 90",
        "City: Lyon | Hotel: 150 | Taxi: (Day: 30) (Night: 45)",
        "Taxi: 5",
    ]


def test_a_header_that_is_switched_off_stays_out(read):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Acme"
    document.sections[0].first_page_header.paragraphs[0].text = "Cover"
    assert texts(read, "a.docx", saved(document)) == ["Acme"]
    document.sections[0].different_first_page_header_footer = True
    assert texts(read, "a.docx", saved(document)) == ["Acme Cover"]


@pytest.mark.parametrize("name", ["a.docx", "a.pptx", "a.xlsx", "a.dotm", "a.ppsx", "a.xltx"])
def test_strict_open_xml_and_templates(read, name):
    book = openpyxl.Workbook()
    book.active["A1"] = "Body"
    data = {"d": word(p("Body")), "p": saved(deck()[0]), "x": saved(book)}[name[2]]
    usual = r"schemas.openxmlformats.org/(\w+ml|officeDocument)/2006/"
    assert texts(read, name, edited(data, "", usual, r"purl.oclc.org/ooxml/\1/")) == ["Body"]


def test_what_cannot_be_read_is_named_and_the_rest_is_kept(read):
    picture = f"<w:r><w:drawing><pic:pic {nsdecls('pic')}/></w:drawing></w:r>"
    data = word(p("Kept.", picture, picture, "<w:r><w:object/></w:r>"), "<w:p><cut")
    sections, skipped = read("a.docx", edited(data, "word/styles.xml", "^<", ""))
    assert [section.text for section in sections] == ["Kept."]
    assert [why.removesuffix(" could not be read") for _, why in skipped] == [
        "1 damaged part (word/document.xml)",
        "1 damaged part (word/styles.xml)",
        "2 pictures",
        "1 embedded object",
    ]


def test_deep_nesting_costs_only_its_paragraph(read):
    sections, [(_, why)] = read("a.docx", word(p("<w:sdt>" * 5000 + "</w:sdt>" * 5000), p("Kept.")))
    assert [section.text for section in sections] == ["Kept."] and "damaged" in why


def test_spans_that_multiply_are_refused(read):
    cell = p("text")
    for _ in range(8):
        cell = tbl(["a", '<w:tcPr><w:gridSpan w:val="999999999"/></w:tcPr>' + cell])
    sections, [(_, why)] = read("a.docx", word(cell))
    assert sections == [] and "times its size" in why


def test_a_slides_formatting_and_numbers(read):
    item = '<a:p><a:pPr><a:buAutoNum type="alphaLcParenR" startAt="2"/></a:pPr>{}</a:p>'
    body = item.format('<a:r><a:t>10</a:t></a:r><a:r><a:rPr baseline="30000"/><a:t>6</a:t></a:r>')
    body += item.format('<a:r><a:rPr strike="sngStrike" baseline="0"/><a:t>old</a:t></a:r>')
    body += item.format('<a:r><a:rPr><a:sym typeface="Wingdings"/></a:rPr><a:t>a \uf0e0 b</a:t></a:r>')
    data = edited(saved(deck()[0]), SLIDE, "<a:p><a:r><a:t>Body</a:t></a:r></a:p>", body)
    assert texts(read, "a.pptx", data) == ["b) 10⁶ c) [struck out: old] d) a → b"]


def test_shapes_are_read_from_the_top_down(read):
    slides, slide = deck()
    group = slide.shapes.add_group_shape()
    for shapes, top, text in [(group.shapes, 6_100_000, "Last"), (group.shapes, 6_000_000, "Low")]:
        shapes.add_textbox(0, top, 9, 9).text = text
    slide.shapes.add_textbox(0, 1000, 9, 9).text = "High"
    hidden = slide.shapes.add_textbox(0, 0, 9, 9)
    hidden.text = "secret"
    hidden.element[0][0].set("hidden", "1")
    assert texts(read, "a.pptx", saved(slides)) == ["High Body Low Last"]


def test_charts(read):
    slides, slide = deck()
    shares, points = CategoryChartData(number_format="0%"), XyChartData()
    year = shares.add_category("2027")
    year.add_sub_category("Q1"), year.add_sub_category("Q2")
    shares.add_series("Web", [0.25, None]), shares.add_series("Shop", [0.75, 1])
    points.add_series("Load").add_data_point(2, 40)
    chart = slide.shapes.add_chart(XL_CHART_TYPE.LINE, 0, 7_000_000, 9, 9, shares).chart
    chart.value_axis.axis_title.text_frame.text = "Share"
    slide.shapes.add_chart(XL_CHART_TYPE.XY_SCATTER, 0, 8_000_000, 9, 9, points)
    assert texts(read, "a.pptx", saved(slides)) == [
        "Body Share",
        "2027 Q1 | Web: 25% | Shop: 75%",
        "2027 Q2 | Shop: 100%",
        "2 | Load: 40",
    ]


def test_smart_art_keeps_who_is_under_whom(read):
    boxes = "".join(
        f'<pt modelId="{text}"><t><bodyPr/><p><r><t>{text}</t></r></p></t></pt>' for text in ("Board", "Sales")
    )
    model = f'<dataModel><ptLst>{boxes}</ptLst><cxnLst><cxn srcId="Board" destId="Sales"/></cxnLst></dataModel>'
    link = f'<Relationship Id="art" Type="{LINKS}/diagramData" Target="webSettings.xml"/></Relationships>'
    data = edited(
        word(p('<w:r><w:drawing><relIds r:dm="art"/></w:drawing></w:r>')), "word/webSettings.xml", "(?s).+", model
    )
    data = edited(data, "word/_rels/document.xml.rels", "</Relationships>", link)
    assert texts(read, "a.docx", data) == ["Board Board > Sales"]


def test_a_damaged_slide_costs_no_other(read):
    slides, _ = deck()
    slides.slides.add_slide(slides.slide_layouts[1]).shapes.title.text = "Second"
    [section], [(place, why)] = read("a.pptx", edited(saved(slides), SLIDE, "^<", ""))
    assert (section.slide, place) == (2, "a.pptx, slide 1") and SLIDE in why


def test_a_text_box_on_a_sheet(read):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        book.add_worksheet().insert_textbox("B2", "Prices exclude tax.")
    assert texts(read, "a.xlsx", file.getvalue()) == ["Prices exclude tax."]


def test_a_raised_minus_and_a_height_in_millimetres_are_read(read):
    minus = f"<w:r><w:rPr>{UP}</w:rPr><w:noBreakHyphen/><w:t>3</w:t></w:r>"
    sections, skipped = read("a.docx", word(p("10", minus, " m", r("2", '<w:position w:val="1.5mm"/>'))))
    assert (sections[0].text, skipped) == ("10⁻³ m²", [])


def test_a_header_mark_counts_only_on_the_first_rows(read):
    marked = tbl(["City", "Inn"], ["Lyon", "1"], ["Rome", "2"], ["Oslo", "3"])
    marked = marked.replace("</w:tr><w:tr>", "</w:tr><w:tr><w:trPr><w:tblHeader/></w:trPr>", 2)
    assert read("a.docx", word(marked))[0][0].text == "City: Lyon | Inn: 1"
