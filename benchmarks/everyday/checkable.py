"""Arithmetic, code and writing that a rule can grade."""

import random
import re
import subprocess
import sys

from kenroute.default.requests import as_messages

# What a function f should do, a call, and its result.
FUNCTIONS = [
    ("returns the sum of the digits of n", "f(4096)", 19),
    ("reverses the order of the words in s", "f('a bc d')", "d bc a"),
    ("counts the vowels in s, in either case", "f('Education')", 5),
    ("returns the second largest distinct value of xs", "f([5, 1, 5, 3])", 3),
    ("removes repeats from xs and keeps the order", "f([3, 1, 3, 2, 1])", [3, 1, 2]),
    ("flattens a list of lists", "f([[1], [2, 3]])", [1, 2, 3]),
    ("returns the number of trailing zeros of n factorial", "f(100)", 24),
    ("returns the median of xs", "f([4, 1, 3, 2])", 2.5),
    ("rotates xs right by k, for any k >= 0", "f([1, 2, 3], 4)", [3, 1, 2]),
    ("returns the running maximum of xs as a list", "f([1, 3, 2, 5])", [1, 3, 3, 5]),
    ("turns camelCase s into snake_case", "f('myLongName')", "my_long_name"),
    ("turns snake_case s into camelCase", "f('my_long_name')", "myLongName"),
    ("formats n seconds as H:MM:SS", "f(3725)", "1:02:05"),
    ("returns the spreadsheet column name of n, with 1 as A", "f(52)", "AZ"),
    ("returns the length of the longest run of equal items in xs", "f([1, 2, 2, 2, 1])", 3),
    ("says whether year y is a leap year", "(f(1900), f(2000))", (False, True)),
    ("splits xs into lists of k items", "f([1, 2, 3], 2)", [[1, 2], [3]]),
    ("swaps each pair of neighbouring characters in s", "f('abcde')", "badce"),
    ("returns the English ordinal of n, such as 2nd", "(f(112), f(23))", ("112th", "23rd")),
    ("masks all but the last four characters of s with #", "(f('123456'), f('12'))", ("##3456", "12")),
    ("returns the first character that occurs once in s", "f('swiss')", "w"),
    ("moves the zeros of xs to the end and returns it", "f([0, 2, 0, 1])", [2, 1, 0, 0]),
    ("returns the nth prime, with 2 as the first", "f(10)", 29),
    ("returns the sums of every k neighbouring items of xs", "f([1, 2, 3, 4], 2)", [3, 5, 7]),
    ("returns the clock hands' smaller angle at h hours and m minutes", "f(15, 30)", 75),
    ("sorts version strings such as 1.10 in rising order", "f(['1.10', '1.2'])", ["1.2", "1.10"]),
    ("returns the items that occur in exactly one of lists a and b, sorted", "f([1, 2], [2, 3])", [1, 3]),
    ("rounds n up to a power of two", "(f(8), f(9), f(1))", (8, 16, 1)),
    ("capitalises every other letter of s, from the first, skipping spaces", "f('abc de')", "AbC dE"),
    ("returns the deepest nesting of round brackets in s", "f('(a(b))(c)')", 2),
]
TOPICS = ["rain", "trains", "coffee", "the moon", "gardens", "winter", "music", "rivers"]
RULES = {
    "of exactly seven words": lambda words: len(words) == 7,
    "that ends with the word 'today'": lambda words: words[-1:] == ["today"],
    "without the word 'the'": lambda words: "the" not in words,
    "that uses the word 'blue' twice": lambda words: words.count("blue") == 2,
    "whose first word starts with B": lambda words: words[0].startswith("b"),
}


def requests():
    rng, rows = random.Random(0), []
    for number in range(40):
        a, b = rng.randint(12, 10 ** (2 + number % 3)), rng.randint(12, 99)
        sign, value = ("+", a + b * 37) if number % 4 == 0 else ("*", a * b)
        text = f"What is {a} {sign} {b * 37 if sign == '+' else b}? Give only the number."
        rows.append({"id": f"arithmetic-{number}", "messages": as_messages(text), "value": value})
    for number, (job, *_) in enumerate(FUNCTIONS):
        text = f"Write a Python function f that {job}. Code only, no comments."
        rows.append({"id": f"code-{number}", "messages": as_messages(text), "settings": {"max_tokens": 200}})
    for number, (topic, rule) in enumerate((topic, rule) for topic in TOPICS for rule in RULES):
        text = f"Write one short sentence about {topic} {rule}."
        rows.append({"id": f"writing-{number}", "messages": as_messages(text), "rule": rule})
    return rows


def is_right(row, answer):
    kind, number = row["id"].split("-")
    if kind == "arithmetic":
        return re.findall(r"\d+", answer.replace(",", ""))[-1:] == [str(row["value"])]
    if kind == "writing":
        return RULES[row["rule"]](re.findall(r"[\w']+", answer.lower()) or [""])
    # This runs the model's code, so read the answers first.
    _, call, value = FUNCTIONS[int(number)]
    code = next(iter(re.findall(r"```(?:python)?\n(.*?)(?:```|\Z)", answer, re.DOTALL)), answer)
    name = next(iter(re.findall(r"^def (\w+)", code, re.MULTILINE)[::-1]), "f")
    program = f"{code}\nf = globals().get('f', {name})\nassert {call} == {value!r}"
    try:
        return subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, timeout=5).returncode == 0
    except subprocess.TimeoutExpired:
        return False
