"""HTML, Markdown and PDF are read as their reader sees them."""

import io

import pytest
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DictionaryObject, FloatObject, NameObject, RectangleObject, StreamObject


def text(read, name, content):
    sections, skipped = read(name, content)
    assert skipped == []
    return " / ".join(" ".join(section.text.split()) for section in sections)


@pytest.mark.parametrize(
    "css, body, shown",
    [
        ("p{backface-visibility:hidden}", "<p>b</p>", "b"),
        (".tab{display:none} .tab.active{display:block}", "<p class=tab>x<p class='tab active'>b", "b"),
        ("#b{display:block} p.t{display:none}", "<p class=t id=b>b<p class=t>x", "b"),
        (".t{display:none !important}", "<p class=t style='display:block'>x<p>b", "b"),
        (".t{display:none}", "<p class=t>x<p class=t style='DISPLAY: block'>b", "b"),
        ("div{font-size:0} p{font:14px serif} i{font-size:2em}", "<div>x<p>b</p>x<i>x</i></div>", "b"),
        ("div{visibility:hidden} p{visibility:visible}", "<div>x<p>b</p><i>x</i></div>", "b"),
        ("p{display:none} @media (min-width:9px){p{display:block}}", "<p>b", "b"),
        ("@media (max-width:9px){p{display:none}}", "<p>b", "b"),
        ("i{display:none} @media print{i{display:block}}", "<p>b<i>x</i>", "b"),
        ("@import 'a;b'; @layer base{i{content:'}';display:none}}", "<p>b<i>x</i>", "b"),
        ("p::before{display:none} p{/* display:none; */ --display:none}", "<p>b", "b"),
        ("p{opacity:0;animation:fade 1s forwards} i{opacity:0} b{opacity:0.5}", "<p><b>b</b><i>x</i>", "b"),
        ("p{display:block}", "<p hidden>b</p><div hidden>x</div>", "b"),
        (".up{vertical-align:super}", "<p>10<span class=up>6</span>", "10⁶"),
        (".old{text-decoration:line-through}", "<p><b class=old>$40</b> $30", "[struck out: $40] $30"),
        ("ol{list-style-type:lower-roman}", "<ol start=4><li>b</ol>", "iv. b"),
        ("p{display:flex}", "<p><b>10</b><b>20</b>", "10 20"),
    ],
)
def test_the_cascade_decides_what_shows(read, css, body, shown):
    assert text(read, "a.html", f"<style>{css}</style>{body}") == shown


@pytest.mark.parametrize(
    "page, shown",
    [
        ("10<sup>6</sup> of H<sub>2</sub>O, V<sub>max</sub>, 1<sup>st</sup>", "10⁶ of H₂O, V_(max), 1st"),
        ("$10<sup><a href='#fn2'>2</a></sup> or 7<a href='#n'><sup>3</sup></a>", "$10[2] or 7[3]"),
        ("<a href='#life'>10<sup>6</sup> cycles</a>", "10⁶ cycles"),
        ("<del>10<sup>6</sup></del> <ins>9</ins>", "[struck out: 10⁶] 9"),
        ("<del><p>One.</p><p>Two.</p></del>", "[struck out: One.] [struck out: Two.]"),
        (
            "<math><semantics><mfrac><mrow><msup><mi>x</mi><mn>2</mn></msup><mo>+</mo><mn>1</mn></mrow>"
            "<msqrt><mi>y</mi></msqrt></mfrac><annotation>tex</annotation></semantics></math>",
            "((x²+1)/(√(y)))",
        ),
        ("<ol type=A start=2><li>b<li value=5>e<li hidden>x<li>f</ol>", "B. b E. e F. f"),
        ("<table><tr><th>Job<th>Steps<tr><td>Fit<td><ol><li>a<li>b</ol></table>", "Job: Fit | Steps: 1. a 2. b"),
        ("<ol reversed><li>b<li>a</ol>", "2. b 1. a"),
        ("<input type=checkbox checked>Pets<input type=radio>Boats", "[checked] Pets [not checked] Boats"),
        ("Name<input value=Ada><input type=hidden value=x><input type=password value=x>", "Name Ada"),
        ("Plan<select><option>Basic<option selected>Team</select>", "Plan Team"),
        ("<details><summary>Why?</summary>Because.</details>", "Why? Because."),
        ("Press<img src=a.png alt=Save>now", "Press Save now"),
        ("<svg><title>x</title><text>10</text><text>20</text></svg>", "10 20"),
        ("<ruby>漢<rp>(</rp><rt>kan</rt><rp>)</rp></ruby>", "漢(kan)"),
        ("<ul class=menu><li><a href=/>Home</a></ul><div class=menu>Soup €4</div>", "Soup €4"),
        ("<html><body>One.</body></html><p>Two.", "One. Two."),
        ("<font>" * 1000 + "10<sup>6</sup><i hidden>x</i>", "10⁶"),
        (
            "<table><tr><td rowspan=2>City<td colspan=2>2027<tr><td>Inn<td>Taxi<tr><td>Lyon<td>1<td>2</table>",
            "City: Lyon | 2027 Inn: 1 | 2027 Taxi: 2",
        ),
        (
            "<table><tr><th rowspan=2>City<th colspan=2>Fee<tr><th>Day<th>Night"
            "<tr><td>Lyon<td rowspan=0>1<td>2<tr><td>Rome<td colspan=999>3</table>",
            "City: Lyon | Fee Day: 1 | Fee Night: 2 / City: Rome | Fee Day: 1 | Fee Night: 3",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_html_keeps_what_its_formatting_says(read, page, shown):
    assert text(read, "a.html", page) == shown


def test_a_cell_spans_any_number_of_rows(read):
    page = "<table><tr><th>Zone<th>Stop<tr><td rowspan=150>North<td>0" + "<tr><td>9" * 149
    assert read("a.html", page)[0][-1].text == "Zone: North | Stop: 9"


def test_markdown_keeps_what_its_formatting_says(read):
    page = "~~$40~~ for 10<sup>6</sup>, or 5[^1] ![a tick](a.png)\n\n[^1]: Weekdays."
    assert text(read, "a.md", page) == "[struck out: $40] for 10⁶, or 5[^1] a tick [^1]: Weekdays."
    assert text(read, "a.md", "Add a <script> tag, or\n\n<title>\n\nhere.") == "Add a <script> tag, or <title> here."


@pytest.mark.parametrize(
    "name, page, part",
    [
        ("a.html", "<iframe src=fees.html></iframe>", "frame fees.html"),
        ("a.html", "<embed src=fees.pdf>", "frame fees.pdf"),
        ("a.html", "<style>p[{display:none}</style>", "style rule p["),
        ("a.html", "<style>q " + "div " * 12 + "{display:none}</style>" + "<div>" * 100, "style sheets"),
        ("a.html", "<table>" + "<tr><td rowspan=0 colspan=1000>a<td>b" * 500 + "</table>", "a table's columns"),
        ("a.md", ">" * 200 + " deep\n\n", "deepest lists or quotes"),
        ("a.md", "![" * 50_000 + "\n\n", "formatting"),
    ],
    ids=["frame", "embed", "rule", "selector", "spans", "quotes", "brackets"],
)
def test_a_part_that_cannot_be_read_is_named_and_the_rest_is_kept(read, name, page, part):
    sections, skipped = read(name, page + "<p>Kept.</p>")
    assert "Kept." in sections[-1].text
    assert [what for what, _ in skipped] == [f"{name}, {part}"]


def named(**entries):
    return DictionaryObject({NameObject(f"/{k}"): NameObject(v) if type(v) is str else v for k, v in entries.items()})


def pdf(*pages, letters=(), rotate=0, annotation=None):
    """Pages of drawing commands in Courier. `letters` says what the codes of a, b, c and so on stand for."""
    writer, file = PdfWriter(), io.BytesIO()
    font = named(Type="/Font", Subtype="/Type1", BaseFont="/Courier")
    if letters:
        pairs = "".join(f"<{97 + at:x}> <{letter.encode('utf-16-be').hex()}>\n" for at, letter in enumerate(letters))
        table = StreamObject()
        table.set_data(f"{len(letters)} beginbfchar\n{pairs}endbfchar".encode())
        font[NameObject("/ToUnicode")] = writer._add_object(table)
    for commands in pages:
        page, stream = writer.add_blank_page(400, 400), StreamObject()
        page[NameObject("/Resources")] = named(Font=named(F=font))
        stream.set_data(commands.encode())
        page.replace_contents(stream)
        page.rotate(rotate)
    if annotation:
        writer.add_annotation(0, annotation)
    writer.write(file)
    return file.getvalue()


def at(x, y, commands):
    return f"BT /F 10 Tf {x} {y} Td {commands} ET "


def small(rise, letters):
    return f"/F 7 Tf {rise} Ts ({letters}) Tj /F 10 Tf 0 Ts "


def rows(*lines, xs=(20, 120, 220)):
    cells = [(x, 200 - 14 * n, cell) for n, line in enumerate(lines) for x, cell in zip(xs, line, strict=True)]
    return "".join(at(x, y, f"({cell}) Tj") for x, y, cell in cells if cell)


SHIFTED = at(20, 200, f"(for 10) Tj {small(4, 6)} ( cycles in H) Tj {small(-2, 2)} (O) Tj") + at(20, 186, "(End.) Tj")
PICTURE = "q 400 0 0 400 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q "
TABLE = ("City", "Inn", "Taxi"), ("Lyon", "", "30"), ("Rome", "100", "20")
TABLE_READ = "City: Lyon | Taxi: 30 / City: Rome | Inn: 100 | Taxi: 20"


@pytest.mark.parametrize(
    "commands, shown",
    [
        (SHIFTED, "for 10⁶ cycles in H₂O End."),
        (at(20, 200, f"{small(4, 14)} (C dating) Tj"), "¹⁴C dating"),
        (at(20, 200, "(8) Tj -2 Ts (*) Tj 0 Ts (4) Tj"), "8*4"),
        (at(20, 200, "(pay 4030 now) Tj") + "44 203 12 0.5 re f 62 198 18 0.5 re f", "pay [struck out: 40]30 now"),
        (at(100, 200, "(on a grid) Tj") + "0 203 400 0.5 re f", "on a grid"),
        (at(20, 200, "(Shown.) Tj") + at(900, 200, "(x) Tj") + at(20, 100, "3 Tr (x) Tj"), "Shown."),
        (at(20, 200, "3 Tr (From OCR.) Tj"), "From OCR."),
        (at(20, 200, "(a b) Tj 0 -14 Td (c d) Tj") + at(220, 200, "(e f) Tj 0 -14 Td (g h) Tj"), "a b c d e f g h"),
        (rows(*TABLE), TABLE_READ),
        (rows(*TABLE, xs=(20, 48, 70)) + "46 160 0.5 55 re f 68 160 0.5 55 re f", TABLE_READ),
    ],
    ids=["shifted", "prefix", "star", "struck", "grid", "unseen", "ocr", "columns", "empty cell", "borders"],
)
def test_a_pdf_keeps_what_its_layout_says(read, commands, shown):
    assert text(read, "a.pdf", pdf(commands)) == shown


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("turn", ["1 0 0 1 0 0", "0 1 -1 0 400 0", "-1 0 0 -1 400 400", "0 -1 1 0 0 400"])
def test_a_turned_page_reads_the_same(read, turn, rotate):
    content = pdf(f"{turn} cm {SHIFTED}", f"{turn} cm {rows(*TABLE)}", rotate=rotate)
    assert text(read, "a.pdf", content) == f"for 10⁶ cycles in H₂O End. / {TABLE_READ}"


def test_a_reviewers_strike_counts(read):
    corners = ArrayObject(map(FloatObject, [44, 208, 56, 208, 44, 198, 56, 198]))
    strike = named(Subtype="/StrikeOut", Rect=RectangleObject([44, 198, 56, 208]), QuadPoints=corners)
    assert text(read, "a.pdf", pdf(at(20, 200, "(pay 40 now) Tj"), annotation=strike)) == "pay [struck out: 40] now"


def test_arabic_keeps_its_ligatures_and_its_order(read):
    content = pdf(at(20, 200, "(abc XP 11 b) Tj"), letters=["م", "لا", "س"])  # drawn from left to right
    assert text(read, "a.pdf", content) == "لا XP 11 سلام"


def test_a_scanned_or_damaged_page_is_named_and_the_rest_is_kept(read):
    content = pdf(at(20, 200, "(Kept.) Tj"), PICTURE + at(20, 200, "(Stamp) Tj")).replace(b"/Count 2", b"/Count 3")
    sections, skipped = read("a.pdf", content)
    assert [section.text for section in sections] == ["Kept.", "Stamp"]
    assert [(what, why.split()[0]) for what, why in skipped] == [
        ("a.pdf, page 2", "mostly"),
        ("a.pdf, page 3", "damaged;"),
    ]


@pytest.mark.parametrize(
    "page, shown",
    [
        ("5 <span style='font-family:Symbol,serif'>m</span>g <font face=Wingdings>ü</font>", "5 μg ✓"),
        ("10<span style='position:relative;top:-.5em;font-size:70%'>6</span>", "10⁶"),
        ("10<i style='vertical-align:top;font-size:70%'>6</i> or <b style='vertical-align:top'>7</b>", "10⁶ or 7"),
        ("<h2><div>10</div><div>20</div></h2>", "10 20"),
        ("<svg><text><tspan x=1>10</tspan><tspan x=1>20</tspan></text></svg>", "10 20"),
        (
            "<b style='display:inline-block'>10</b>20<b style='float:right'>30</b>40<b role=cell>50</b>",
            "10 20 30 40 50",
        ),
        ("<math><mfenced><mn>1</mn><mn>2</mn></mfenced></math>", "(1, 2)"),
        ("<style>p{display:none} :checked+p{display:block}</style><body><input type=radio><p>Tab", "[not checked] Tab"),
        ("<table><tr><th>Plan<th>Fee<tr><td><h3>Team</h3><td>9</table>", "Plan: Team | Fee: 9"),
        ("<table><tr><th>Plan<th>Fee<tr><td>A<td><table><tr><td>Day<td>3</table></table>", "Plan: A | Fee: (Day 3)"),
    ],
)
def test_figures_that_a_page_shows_apart_stay_apart(read, page, shown):
    assert text(read, "a.html", page) == shown


def test_a_product_in_markdown_is_no_emphasis(read):
    assert text(read, "a.md", "*Cut* 2*3*4 or 3*y*2, **not** 2**3**2") == "Cut 2*3*4 or 3*y*2, not 2**3**2"


def test_prices_after_dots_and_totals_at_the_foot_of_a_pdf_are_kept(read):
    prices = at(20, 200, "(Fee ........ 40) Tj 0 -14 Td (Late ........ 1) Tj")
    pages = [prices + at(20, 20, "(450) Tj"), at(20, 200, "(Due) Tj") + at(20, 20, "(75) Tj")]
    assert text(read, "a.pdf", pdf(*pages)) == "Fee ........ 40 Late ........ 1 450 / Due 75"
