import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kenroute.records import Passage
from kenroute.retrievers.documents.chunking import chunk, embedded_text
from kenroute.retrievers.documents.readers import find_files
from kenroute.retrievers.documents.sentences import sentences


def test_markdown_keeps_its_headings(read):
    text = "---\ntitle: Guide\n---\nIntro.\n# A\n## B\nOne.\n```\n# code\n```\n## Bare\n\nC\n===\nTwo.\n"
    sections, _ = read("a.md", text.replace("\n", "\r\n").encode("utf-16"))
    assert [(s.title, s.text) for s in sections] == [
        ("Guide", "Intro."),
        ("Guide > A > B", "One.\n\n# code"),
        ("Guide > A > Bare", "Bare"),
        ("Guide > C", "Two."),
    ]


def test_html_gives_what_a_reader_sees(read):
    page = (
        "<meta charset=koi8-r><title>T</title><script>x()</script><!-- note --><nav>Home</nav><h1>T</h1><h2>Fees</h2>"
        "<p>Un<b>paid</b> &amp;\n да<p>Next<table><tr><td>a</td><td>b</td></tr></table>" + "<div>" * 2000 + "deep"
    )
    [section], _ = read("a.html", page.encode("koi8-r"))
    assert (section.title, section.text) == ("T > Fees", "Unpaid & да\n\nNext\n\na | b\n\ndeep")


def test_a_page_that_declares_latin_1_is_read_as_a_browser_reads_it(read):
    [section], _ = read("a.html", "<meta charset=iso-8859-1><p>“Tea” is €2.".encode("cp1252"))
    assert section.text == "“Tea” is €2."


@pytest.mark.parametrize(
    "name, hidden",
    [
        ("a.md", "<!-- secret\n\nsecret -->"),
        ("a.md", "<div hidden>secret</div>"),
        ("a.md", "[secret]: https://example.com/secret"),
        ("a.html", "<p style='display: none'>secret</p>"),
        ("a.html", "<style>.x { display: none } @media print { p { display: none } }</style><p class=x>secret</p>"),
    ],
)
def test_what_a_reader_does_not_see_stays_out(read, name, hidden):
    assert [section.text for section in read(name, f"{hidden}\n\n<p>Shown.</p>")[0]] == ["Shown."]


def test_invisible_characters_and_spellings_do_not_count(read):
    [section], _ = read("a.txt", "\x1b[32mCafe\u0301\x1b[0m\xa0o\bopens\u200b late\xadr.")
    assert section.text == "Café opens later."


TABLES = {
    "a.md": "| City | Hotel | Taxi |\n|---|---|---|\n| Madrid | 205 | 42 |\n| Lyon | 150 | 30 |",
    "a.html": "<table><tr><th>City<th>Hotel<th>Taxi<tr><td>Madrid<td>205<td>42<tr><td>Lyon<td>150<td>30</table>",
    "a.txt": "City     Hotel   Taxi\n------   -----   ----\nMadrid   205     42\nLyon     150     30",
    "a.csv": '\ufeffsep=;\r\n;;\r\n"City";Hotel;Taxi\r\nMadrid; 205;42\r\n\r\nLyon;150;30\r\n',
    "a.tsv": "City\tHotel\tTaxi\nMadrid\t205\t42\nLyon\t150\t30",
    "a.json": '[{"City": "Madrid", "Hotel": 205, "Taxi": 42}, {"City": "Lyon", "Hotel": 150, "Taxi": 30}]',
    "a.jsonl": '{"City": "Madrid", "Hotel": 205, "Taxi": 42}\n{"City": "Lyon", "Hotel": 150, "Taxi": 30}',
}


@pytest.mark.parametrize("name", TABLES)
def test_each_row_keeps_its_column_names(read, name):
    rows, skipped = read(name, TABLES[name])
    assert [row.text for row in rows] == ["City: Madrid | Hotel: 205 | Taxi: 42", "City: Lyon | Hotel: 150 | Taxi: 30"]
    assert skipped == []


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.csv", "Landlord,Acme Ltd\nTenant,Ada Example\nRent,940"),
        ("a.txt", "Landlord   Acme Ltd\nTenant     Ada Example\nRent       940"),
        ("a.html", "<table><tr><td>Landlord<td>Acme Ltd<tr><td>Tenant:<td>Ada Example<tr><td>Rent<td>940</table>"),
    ],
)
def test_a_list_of_facts_is_not_taken_for_column_names(read, name, text):
    assert [row.text for row in read(name, text)[0]] == ["Landlord: Acme Ltd", "Tenant: Ada Example", "Rent: 940"]


def test_a_sheet_with_titles_grouped_columns_and_a_second_table(read):
    text = "Limits,,,,\n,2026,,2027,\nCity,Hotel,Taxi,Hotel,Taxi\nLyon,1,2,3,4\n,,,,\nFees,,,,\nItem,Fee,,,\nVisa,80,,,"
    assert [(row.id, row.title, row.text) for row in read("a.csv", text)[0]] == [
        ("row 4", "Limits", "City: Lyon | 2026 Hotel: 1 | 2026 Taxi: 2 | 2027 Hotel: 3 | 2027 Taxi: 4"),
        ("row 8", "Fees", "Item: Visa | Fee: 80"),
    ]


def test_a_row_too_long_for_the_embedder_repeats_its_name(counter):
    row = "cats: purr" + "".join(f" | dogs: {'bark ' * 10}{n}" for n in range(9))
    parts = [passage.text for passage in chunk(Passage(row), counter, 16, 0)]
    assert len(parts) > 1 and all(part.startswith("cats: purr | dogs: ") for part in parts)


def test_nested_json_is_titled_by_its_keys(read):
    text = '{"plans": {"basic": {"price": 9.50, "seats": 1}, "team": {"price": 29, "sso": true}}}'
    assert [(s.title, s.text) for s in read("a.json", text)[0]] == [
        ("plans > basic", "price: 9.50 | seats: 1"),
        ("plans > team", "price: 29 | sso: true"),
    ]


def test_a_manual_page_keeps_each_term_with_its_definition(read):
    page = """OPTIONS
   Network
       -w seconds
       --wait=seconds
           Pause between two trans\u2010
           fers of files.

EXIT CODES
       42     Aborted by callback.

       52     The server did not
              reply.
"""
    assert [(s.title, " ".join(s.text.split())) for s in read("a.txt", page)[0]] == [
        (
            "OPTIONS > Network > -w seconds, --wait=seconds",
            "-w seconds, --wait=seconds: Pause between two transfers of files.",
        ),
        ("EXIT CODES > 42", "42: Aborted by callback."),
        ("EXIT CODES > 52", "52: The server did not reply."),
    ]


def test_a_note_heads_only_its_own_box(read):
    page = "<h2>Memory</h2><dl><dt>a_size<dd>One.<div class=note><h3>Note</h3>Two.</div><dt>b_size<dd>Three.</dl>"
    assert [(s.title, s.text) for s in read("a.html", page)[0]] == [
        ("Memory > a_size", "a_size: One.\n\nNote:\nTwo."),
        ("Memory > b_size", "b_size: Three."),
    ]


def test_a_setting_keeps_its_default(read, counter):
    entry = "`max_owls`\n\n" + "Owls hoot at night. " * 4 + "\n\nDefault: 20\n\n`max_bees`\n\nBees hum.\n\nDefault: 7"
    [owls], [bees] = (chunk(section, counter, 16, 0) for section in read("a.md", entry)[0])
    assert owls.text.startswith("max_owls: ") and owls.text.endswith("Default: 20")
    assert bees.text == "max_bees: Bees hum.\n\nDefault: 7"


def test_jsonl_loses_only_its_bad_lines(read):
    text = '{"id": 7, "title": "T", "text": "a\u2028b \\ud83d"}\n{cut\n{"id": "x"}\n\n{"Text": "c"}\n'
    sections, skipped = read("a.jsonl", text)
    assert sections == [Passage("a\u2028b \ufffd", "a.jsonl", "7", "T"), Passage("c", "a.jsonl", "line 5")]
    assert [name for name, _ in skipped] == ["a.jsonl, line 2", "a.jsonl, line 3"]


@pytest.mark.parametrize(
    "name, content, why",
    [
        ("a.txt", b"\x7fELF\0\0", "binary"),
        ("a.md", b"", "no text"),
        ("a.pdf", b"%PDF-1.4 cut", "cannot be read as a PDF"),
        ("a.docx", b"PK cut", "cannot be read as a Word document"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0", "password"),
        ("a.json", b'{"a": 1}\n{"a": 2}', "name it .jsonl"),
    ],
    ids=["binary", "empty", "broken", "word", "locked", "lines"],
)
def test_an_unreadable_file_is_named(read, name, content, why):
    sections, [(skipped, reason)] = read(name, content)
    assert (sections, skipped) == ([], name) and why in reason


def test_finding_files(docs):
    (docs / "loop").symlink_to(docs)
    (docs / "gone.md").symlink_to(docs / "nowhere")
    (docs / ".git").mkdir()
    (docs / "logo.png").write_bytes(b"\x89PNG")
    os.mkfifo(docs / "pipe.txt")
    skipped = []
    found = find_files([docs, docs / "owls.txt"], docs / "out", skipped)
    assert [source for source, _ in found] == ["docs/bees.txt", "docs/owls.txt", "docs/pets.md"]
    assert sorted(dict(skipped)) == ["docs/.git", "docs/gone.md", "docs/logo.png", "docs/pipe.txt"]


def test_sentences():
    parts = [
        "Dr. J. Doe paid 3.5 euros, e.g. for No. 4. ",
        '"Why?" she asked.\n\n',
        "List\n",
        "1. One\n",
        "- two. ",
        "好。",
    ]
    assert sentences("".join(parts)) == parts


def test_chunks_are_whole_sentences(counter):
    one, two, three = "Cats purr all day.", "Dogs bark at night.", "Owls hoot at night."
    section, long = Passage(f"{one} {two} {three}"), "The sky is blue " * 5 + "all day."
    assert [p.text for p in chunk(section, counter, 10, 0)] == [f"{one} {two}", three]
    assert [p.text for p in chunk(section, counter, 10, 5)] == [f"{one} {two}", f"{two} {three}"]
    assert [p.text for p in chunk(Passage(f"{one} {long} {two}"), counter, 10, 0)] == [one, long, two]


PIECES = st.lists(st.sampled_from(["cats ", "Purr. ", "\n\n", "xq" * 45, " ", "-", "[SEP]", "北"]), max_size=60).map(
    "".join
)


@settings(derandomize=True, max_examples=80, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(PIECES, PIECES, st.integers(8, 62))
def test_chunks_fit_the_window_and_lose_nothing(counter, text, title, size):
    passages = chunk(Passage(text, title=title.strip()), counter, size, 0)
    assert "".join("".join(p.text for p in passages).split()) == "".join(text.split())
    assert all(count <= counter.room for count in counter.count([embedded_text(p, counter) for p in passages]))
