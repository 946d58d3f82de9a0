import io
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from kenroute.records import Passage
from kenroute.retrievers.documents.chunking import chunk, embedded_text
from kenroute.retrievers.documents.readers import find_files, read_sections
from kenroute.retrievers.documents.sentences import sentences


def pdf(*pages, password=None):
    def named(**entries):
        pairs = entries.items()
        return DictionaryObject({NameObject(f"/{k}"): NameObject(v) if isinstance(v, str) else v for k, v in pairs})

    writer, file = PdfWriter(), io.BytesIO()
    for text in pages:
        page, stream = writer.add_blank_page(300, 300), StreamObject()
        page[NameObject("/Resources")] = named(Font=named(F=named(Type="/Font", Subtype="/Type1", BaseFont="/Courier")))
        stream.set_data(f"BT /F 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page.replace_contents(stream)
    if password:
        writer.encrypt(password, algorithm="RC4-128")
    writer.write(file)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        skipped = []
        return list(read_sections(tmp_path / name, name, lambda *skip: skipped.append(skip))), skipped

    return read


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


def test_pdf_keeps_its_pages_and_names_those_without_text(read):
    sections, skipped = read("a.pdf", pdf("First page.", "", "Third page."))
    assert [(s.page, s.text) for s in sections] == [(1, "First page."), (3, "Third page.")]
    assert [name for name, _ in skipped] == ["a.pdf, page 2"]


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
        ("a.pdf", pdf(""), "OCR"),
        ("a.pdf", pdf("Secret.", password="p"), "password"),
    ],
    ids=["binary", "empty", "broken", "scan", "locked"],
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
    skipped = {}
    found = find_files([docs, docs / "owls.txt"], docs / "out", skipped.__setitem__)
    assert [source for source, _ in found] == ["docs/bees.txt", "docs/owls.txt", "docs/pets.md"]
    assert sorted(skipped) == ["docs/.git", "docs/gone.md", "docs/logo.png", "docs/pipe.txt"]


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
