"""Made-up traffic: a coding agent's conversations, and two applications that differ only in their system prompt."""

import json
import random
import re

from benchmarks.support.caching import calling, text_of, with_mark
from benchmarks.support.upstream import Say

TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": {"type": "object"}}}]
WORDS = re.findall(r"\w+", "def return self value import class list None for in if else data path name result item")
EASY, HARD = "All tests passed in", "Traceback: deadlock and race condition in"
APPLICATIONS = (
    "You sort support tickets. Reply with the queue's name.",
    "You review contracts for a law firm. Reply with the clause at risk.",
)


def chance(*keys):
    return random.Random(str(keys)).random()


def conversation(name, start, sizes, gaps, hard_share, written=None):
    """Each step's prompt has about so many characters. The last tool result says whether the step is hard."""
    dice, steps = random.Random(name), []
    messages = [{"role": "system", "content": "You are a coding agent. " * min(sizes[0] // 48, 200)}]
    for step, (size, gap) in enumerate(zip(sizes, gaps, strict=True)):
        said = (
            f"{HARD if dice.random() < hard_share else EASY} step <{name}.{step}> [{written[step] if written else 60}] "
        )
        room = size - sum(len(text_of(message)) for message in messages) - len(said)
        said += " ".join(dice.choices(WORDS, k=max(room, 0) // 5))
        if step:
            call = {"id": f"c{step}", "type": "function", "function": {"name": "edit", "arguments": "{}"}}
            messages += [{"role": "assistant", "content": None, "tool_calls": [call]}]
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": said}]
        else:
            messages += [{"role": "user", "content": said}]
        start += gap
        steps.append((start, {"messages": with_mark(messages), "tools": TOOLS}))
    return steps


def coding(count, seed, steps=10):
    """Half of the tasks are easy all the way. Now and then the user is away for longer than a cache lasts."""
    found = []
    for number in range(count):
        dice = random.Random(f"{seed}-{number}")
        first, growth = dice.randint(12_000, 24_000), dice.randint(1500, 4000)
        gaps = [600 if dice.random() < 0.05 else dice.randint(5, 40) for _ in range(steps)]
        sizes = [first + growth * step for step in range(steps)]
        found.append(conversation(f"{seed}-{number}", 60 * number, sizes, gaps, dice.choice([0, 0.4])))
    return found


def coder(body):
    """`strong` is always right. Any other model fails most hard steps, and hardly any easy one."""
    last = text_of(body["messages"][-1])
    step, written = re.search(r"<(\S+)> \[(\d+)\]", last).groups()
    is_wrong = body["model"] != "strong" and chance(step, body["model"]) < (0.7 if HARD in last else 0.005)
    return calling("edit", {"step": step, "patch": body["model"] if is_wrong else "right"}, int(written))


def two_applications(count, seed):
    def request(number):
        system = f"{APPLICATIONS[number % 2]} Today is 2027-01-{1 + number % 28:02}."
        question = f"Item {seed}-{number}: " + " ".join(random.Random(f"{seed}-{number}").choices(WORDS, k=12))
        return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": question}]}

    return [[(number, request(number))] for number in range(count)]


def clerk(body):
    """A cheap model can do only the first application."""
    system, question = (text_of(message) for message in body["messages"])
    is_wrong = body["model"] != "strong" and "contracts" in system and chance(question) < 0.6
    return Say(
        json.dumps({"label": int(100 * chance(question, is_wrong)) + 100 * is_wrong}), usage=(0, 8), logprob=None
    )
