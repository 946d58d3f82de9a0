import csv
import gzip
import io
import json
from pathlib import Path

import openpyxl
import pytest

from kenroute.errors import InputError
from kenroute.evaluation.sources.questions import rows as limits
from kenroute.evaluation.sources.questions.outcomes import LoggedOutcome
from kenroute.evaluation.sources.questions.rows import read_rows

CLEAN = [("Where is the café, señor?", ("São Paulo",)), ("Metres in a km?", ("1,000",))]
CSV = 'question,answer\n"Where is the café, señor?",São Paulo\nMetres in a km?,"1,000"\n'
OBJECTS = [{"question": question, "answers": answers} for question, answers in CLEAN]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
TSV = "Prompt\tAnswer\nWhere is the café, señor?\tSão Paulo\nMetres in a km?\t1,000\n"


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(tmp_path / name)

    return read


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "name, content",
    [
        ("q.jsonl", JSONL),
        ("q.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n \r\n")),
        ("q.jsonl", JSONL.replace("question", "Query").encode("utf-16")),
        ("q.json", JSONL),
        ("q.log", JSONL),
        ("q.json", json.dumps(OBJECTS, indent=2)),
        ("q.json", json.dumps({"version": 1, "questions": OBJECTS})),
        ("q.csv", CSV),
        ("Q.CSV", CSV.encode("utf-8-sig")),
        ("q.csv", CSV.encode("cp1252")),
        ("q.csv", CSV.replace("\n", "\r")),
        ("q.csv", "Questions,\nExported in May,\n\n" + CSV.replace("Paulo\n", "Paulo\n,\n\n")),
        ("q.csv", "sep=;\n" + TSV.replace("\t", ";")),
        ("q.tsv", TSV),
        ("q.txt", TSV.encode("utf-16")),
        ("q.txt", ("May's questions\n\n" + TSV).encode("utf-16")),
        ("q.txt", CSV),
        ("q.txt", JSONL),
        ("q.csv", CSV.replace("answer", "Correct answer")),
        ("q.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("q.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("q.json", json.dumps({key: dict(enumerate(row[key] for row in OBJECTS)) for key in OBJECTS[0]})),
        ("q.json", json.dumps({key: [row[key] for row in OBJECTS] for key in OBJECTS[0]})),
        ("q.json", json.dumps(dict(enumerate(OBJECTS)))),
        ("q.json", json.dumps({"columns": ["question", "answers"], "index": [0, 1], "data": CLEAN})),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_every_form_reads_as_the_clean_file(read, name, content):
    assert [(row.query, row.answers) for row in read(name, content)] == CLEAN


def test_a_workbook_reads_as_the_clean_file(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for cells in [["May's questions"], [], *csv.reader(io.StringIO(CSV)), ["Two\nlines", 7]]:
        sheet.append(cells)
    book.save(tmp_path / "q.xlsx")
    assert [(row.query, row.answers) for row in read_rows(tmp_path / "q.xlsx")] == [*CLEAN, ("Two\nlines", ("7",))]


@pytest.mark.parametrize(
    "cell, golds",
    [
        ("['tungsten' 'wolfram']", ("tungsten", "wolfram")),
        ("['a 1' \"it's\"\n 'array(x)']", ("a 1", "it's", "array(x)")),
        ("{'text': array(['a', 'b'], dtype=object), 'answer_start': array([1, 2], dtype=int32)}", ("a", "b")),
        ('{"text": ["a", "b"], "answer_start": [1, 2]}', ("a", "b")),
        ("[{'text': 'a', 'answer_start': 1}\n {'text': 'b', 'answer_start': 2}]", ("a", "b")),
        ("{1, 2}", ("{1, 2}",)),
        ('{"city": "Oslo"}', ('{"city": "Oslo"}',)),
    ],
)
def test_gold_answers_as_pandas_prints_them(read, cell, golds):
    text = io.StringIO()
    csv.writer(text).writerows([["question", "answer"], ["q", cell]])
    assert read("q.csv", text.getvalue())[0].answers == golds


def test_outcomes_in_flat_columns_and_any_case(read):
    header = "question,Outcomes.GPT-4.1.Correct,outcomes.GPT-4.1.Input tokens,outcomes.claude-3.5\n"
    both, one = read("q.csv", header + "q,TRUE,12.0,0\nr,,,1\n")
    assert both.outcomes == {"GPT-4.1": LoggedOutcome(True, input_tokens=12), "claude-3.5": LoggedOutcome(False)}
    assert one.outcomes == {"claude-3.5": LoggedOutcome(True)}
    [row] = read(
        "q.jsonl", lines({"question": "q", "outcomes": {"a": {"Correct": 1, "Cost": 2, "mean_logprob": -0.5}}})
    )
    assert row.outcomes == {"a": LoggedOutcome(True, cost=2, mean_logprob=-0.5)}


def test_a_closing_reply_is_the_logged_answer(read):
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me"}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    bare, named = read("q.jsonl", lines({"messages": chat}, {"messages": chat, "model": "m", "tools": tools}))
    assert (bare.query, bare.answers, bare.outcomes) == (chat[:1], ("Me",), {"logged": LoggedOutcome(answer="Me")})
    assert (named.answers, named.outcomes, named.settings) == ((), {"m": LoggedOutcome(answer="Me")}, {"tools": tools})


def test_one_question_a_line(read):
    assert len(read("q.txt", "In SQL, query, or view?\nWhy?\n")) == 2
    rows = read("q.txt", "One, two?\n\n{three}\u2028four\n")
    assert [(row.id, row.line, row.query) for row in rows] == [("1", 1, "One, two?"), ("2", 3, "{three}\u2028four")]
    assert [row.query for row in read("q.csv", 'question\nOne, two?\n"A, b"\n"X" means?\n')] == [
        "One, two?",
        "A, b",
        '"X" means?',
    ]


def test_an_answer_beside_the_ground_truth_is_no_gold(read):
    rows = read("q.csv", "question,answer,ground_truth\nCapital of France?,Rome,Paris\nOf Peru?,Quito,\n")
    assert [row.answers for row in rows] == [("Paris",), ()]


def test_gold_answers_stay_text(read):
    golds = ["007", "NA", "None", "1.10", "[0, 1]", "=SUM(A1)", "null"]
    assert [row.answers for row in read("q.tsv", "question\tanswer\n" + "".join(f"q\t{g}\n" for g in golds))] == [
        (gold,) for gold in golds
    ]
    [row] = read("q.jsonl", '{"id": 7, "question": "q", "answers": [1.10, 0, false, null, NaN, ""]}')
    assert (row.id, row.answers) == ("7", ("1.10", "0", "false"))


def test_lists_of_answers(read):
    rows = read("q.csv", 'question,answers\nq,"[""a"", ""b""]"\nq,"[\'a\', \'b\']"\n')
    rows += read("q.jsonl", lines({"question": "q", "answers": {"text": ["a", "b"], "answer_start": [1, 2]}}))
    assert [row.answers for row in rows] == [("a", "b")] * 3


@pytest.mark.parametrize(
    "bad, why",
    [
        ('{"question": " "}', "empty"),
        ('{"question": "cut', "not valid JSON"),
        ('{"other": 1}', "no question"),
        ('{"question": "a", "prompt": "b"}', "either could be"),
        ('{"question": "a", "question": "b"}', "twice"),
        ('{"question": {"a": 1}}', "string or a list"),
        ('{"messages": [{"role": "robot", "content": "x"}]}', "role"),
        (json.dumps({"messages": [{"role": "user", "content": "q"}, {"role": "ai", "parts": ["a"]}]}), "closing reply"),
        ('{"question": "q", "documents": [1]}', "document 1"),
        ('{"question": "q", "outcomes": {"a": {"correct": "maybe"}}}', "true or false"),
        ('{"question": "q", "outcomes": {"a": {"correct": true, "cost": -1}}}', "0 or more"),
        ('{"question": "q", "outcomes": {"a": {"corect": true}}}', "neither"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_row_keeps_its_place(read, bad, why):
    first, broken, last = read("q.jsonl", f'{{"question": "a"}}\n\n{bad}\n{{"question": "b"}}\n')
    assert (first.query, first.error, last.query, last.error) == ("a", None, "b", None)
    assert broken.line == 3 and broken.error.startswith("line 3: ") and why in broken.error


def test_an_unquoted_comma_fails_its_row_rather_than_shifting_cells(read):
    bad, good = read("q.csv", 'question,answer\nMetres in a km?,1,000\n"Two\nlines",x\n')
    assert "3 cells under 2 columns" in bad.error
    assert (good.query, good.line) == ("Two\nlines", 3)


@pytest.mark.parametrize(
    "name, content, why",
    [
        ("q.jsonl", "", "no questions"),
        ("q.csv", "question,answer\n", "no questions"),
        ("q.jsonl", '{"frage": "x"}', "found: frage"),
        ("q.csv", "Who?,Me\n", "no column named"),
        ("q.csv", "question,Question\na,b\n", "two columns"),
        ("q.csv", 'question,answer\n"open,x\nnext,y\n', "line 2: a quote is not closed"),
        ("q.json", '[\n{"question": "a"},\n', "not valid JSON"),
        ("q.json", '// May\n[\n"a",\n"b"\n]', "not valid JSON"),
        ("q.json", '{"train": ["a"], "test": ["b"]}', "several lists"),
        ("q.csv", b"\x89PNG\0\0", "binary"),
        ("q.xlsx", "", "save it as CSV"),
        ("q.parquet", "", "save it as CSV"),
        ("q.jsonl.gz", b"\x1f\x8b\x08", "damaged"),
    ],
)
def test_trouble_with_the_file_is_named(read, name, content, why):
    with pytest.raises(InputError, match=why):
        read(name, content)


def test_limits_and_missing_files(read, tmp_path, monkeypatch):
    for path in (tmp_path / "absent.jsonl", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            read_rows(path)
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="more than 2 rows"):
        read("q.txt", "a\nb\nc\n")
    monkeypatch.setattr(limits, "MAX_BYTES", 3)
    with pytest.raises(InputError, match="larger than the limit"):
        read("q.txt", "abcd")


def test_conversations_documents_and_outcomes(read):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    documents = [{"text": "A passage.", "page": 2}]
    logged = {"answer": "Me", "cost": 0.5, "input_tokens": 3, "output_tokens": 1}
    outcomes = {"Weak": {"correct": False}, "mid": 1, "strong": logged, "unrun": None}
    first, second, third = read(
        "q.jsonl",
        lines(
            {"messages": messages, "documents": documents, "outcomes": outcomes, "set": "logs"},
            {"request_id": "r", "query": messages, "signals": {"glu": -0.1}},
            {"question": "half \ud83d"},
        ),
    )
    assert (first.query, first.documents, first.set) == (messages, documents, "logs")
    assert first.outcomes == {
        "Weak": LoggedOutcome(False),
        "mid": LoggedOutcome(True),
        "strong": LoggedOutcome(None, "Me", 0.5, 3, 1),
    }
    assert (second.query, third.query) == (messages, "half \ufffd")


def test_the_example_questions_read():
    rows = read_rows(Path(__file__).parents[2] / "examples" / "questions.jsonl")
    assert len(rows) >= 20 and all(row.answers and not row.error for row in rows)


@pytest.mark.parametrize(("version", "words"), [(1, "operations.log_text"), (2, "upgrade kenroute")])
def test_a_decision_log_that_cannot_be_recorded_says_why(tmp_path, version, words):
    (tmp_path / "log.jsonl").write_text(f'{{"kenroute_log": {version}, "action": "answer"}}\n')
    with pytest.raises(InputError, match=words):
        read_rows(tmp_path / "log.jsonl")


def test_a_workbook_gives_its_cells_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for row, (value, form) in enumerate([(0.25, "0%"), (7, "000"), (2 / 3, "0.00"), (1, "0")], 2):
        book.active.append(["q", value])
        book.active.cell(row, 2).number_format = form
    book.active.row_dimensions[5].hidden = True
    book.active["XFD1048576"].number_format = "0.0"
    book.save(tmp_path / "q.xlsx")
    *shown, hidden = read_rows(tmp_path / "q.xlsx")
    assert [row.answers for row in shown] == [("25%",), ("007",), ("0.67",)] and "1 hidden row" in hidden.error


@pytest.mark.parametrize("column", ["messages", "prompt"])
@pytest.mark.parametrize("between", [", ", "\n "])
def test_a_conversation_that_pandas_printed_is_no_question(read, column, between):
    chat = [{"role": "system", "content": "It's late."}, {"role": "user", "content": "Who?"}]
    text = io.StringIO()
    csv.writer(text).writerows([[column], [f"[{between.join(map(repr, chat))}]"], [repr(chat)[:-9]]])
    whole, cut = read("q.csv", text.getvalue())
    assert whole.query == chat and "not JSON" in cut.error
