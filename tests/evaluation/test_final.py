import pytest

from kenroute.grading.final import final_answer, is_right, same_answer

WHO = "Who wrote the novel Dracula?"
ESSAY = "Bees matter to farms in many ways. " * 10


def agree(ours, theirs, question):
    one, other = (final_answer(text, question=question) for text in (ours, theirs))
    assert same_answer(one, other) == same_answer(other, one)
    return same_answer(one, other)


@pytest.mark.parametrize(
    ("ours", "theirs", "question"),
    [
        ('```json\n{"reasoning": "\\frac{1}{2} of 3", "answer": "1,200"}\n```', "So the answer is $1200.00.", ""),
        ('{"answer": 0.5}', r"We get \boxed{\dfrac{1}{2}}", ""),
        ('{"label": "spam", "reason": "a link"}', '{"reason": "it shouts", "label": "spam"}', ""),
        ('{"answer": "[1, \'a\']"}', 'The answer is `[1,"a"]`', ""),
        ("First 3 x 4 = 12.\nThen she has 14 apples.", "Add two to twelve.\n#### 14", "She buys 2 more. How many?"),
        ("B) Venus", "The correct answer is (B).", ""),
        ("**B**", "Let me think.\nAnswer: B. Venus is the hottest.", ""),
        ("Yes, it is safe.", "yes", "Is it safe?"),
        ("Bram Stoker wrote Dracula.", "The novel was written by **Bram Stoker**.\nIt came out in 1897.", WHO),
        ("Stoker", "Bram Stoker", WHO),
        ("1897", "It came out in 1897.", "When did it come out?"),
        ("<answer>Paris</answer>", "PARIS.", ""),
        ("東京", "東京。", ""),
    ],
)
def test_the_same_result_in_other_words_agrees(ours, theirs, question):
    assert agree(ours, theirs, question)


@pytest.mark.parametrize(
    ("ours", "theirs", "question"),
    [
        ('{"reasoning": "2 + 2", "answer": "4"}', '{"reasoning": "2 + 2", "answer": "5"}', ""),
        ('{"label": "spam", "id": 1}', '{"label": "ham", "id": 1}', ""),
        ('{"answer": "[1, 2]"}', '{"answer": "[2, 1]"}', ""),
        ("-4", "4", ""),
        ("3 million", "3 billion", ""),
        ("007", "7", ""),
        ("A) Mars", "B) Mars", ""),
        ("Yes, it is.", "No, it is not.", "Is it?"),
        ("It is safe.", "It is not safe.", "Is it safe?"),
        ("The novel Dracula was written by Bram Stoker.", "The novel Dracula was written by Mary Shelley.", WHO),
        ("Stoker", "Stoker or Shelley", WHO),
        ("Paris", "Lyon", "Which is larger, Paris or Lyon?"),
        ("C. S. Lewis", "C. P. Snow", ""),
        ("1897", "In 1897, or so some say; others say 1899.", "When?"),
        (ESSAY + "Keep 3 hives.", ESSAY + "Plant 3 trees.", ""),
        ("```python\nx = 1\n```", "```python\ny = 1\n```", ""),
        ("I don't know.", "I don't know.", WHO),
        ("", "", ""),
    ],
)
def test_another_result_or_none_does_not(ours, theirs, question):
    assert not agree(ours, theirs, question)


@pytest.mark.parametrize("piece", ["*", "\\boxed{", '"answer": [', "1", "1,", "answer ", "{", "<answer>", " ", "a. "])
def test_a_long_odd_reply_gives_a_short_result_or_stays_prose(piece):
    final = final_answer(piece * 50_000 + "x")
    assert final.kind == "prose" or len(final.text) <= 4000


@pytest.mark.parametrize("grader", [None, "contains", "exact", "f1", "number"])
@pytest.mark.parametrize(
    "ours, theirs, is_same",
    [
        ('{"approve": false, "fraud": true}', '{"approve": true, "fraud": false}', False),
        ('{"entities": []}', '{"entities": ["Ada", "Paris"]}', False),
        ('{"result": "refund", "amount": 10}', '{"result": "refund", "amount": 9000}', False),
        ('{"result": "refund"}', '{"result": "refund denied"}', False),
        ('{"ok": false, "reason": "fraud"}', '{"ok": false, "reason": "late"}', False),
        ("[1, 2]", "[2, 1]", False),
        ('{"a": 1, "b": 2}', "a 1 b 2", False),
        ('{"b": [10.0], "a": "x"}', 'Here:\n```json\n{"a":"x","b":[10]}\n```', True),
        ('{"ok": true, "reasoning": "It is fine."}', '{"reasoning": "All is well.", "ok": true}', True),
    ],
)
def test_json_is_equal_field_by_field_under_any_grader(ours, theirs, is_same, grader):
    one, other = final_answer(ours), final_answer(theirs)
    assert same_answer(one, other, grader) == same_answer(other, one, grader) == is_same
    assert is_right(theirs, [ours], grader or "contains") == is_same
