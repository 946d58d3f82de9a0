"""Writes the example log beside this file. All of it is made up: the shop, the three models and their answers.

Each model is right by a roll of dice, with odds that depend on the kind of request. So the log shows how
`kenroute tune` works, and says nothing of what real models save.
"""

import csv
import gzip
import json
import random
from datetime import date, timedelta
from pathlib import Path

PRICES = {"acme-nano": (0.1, 0.4), "acme-mini": (0.5, 2.0), "acme-large": (3.0, 15.0)}  # dollars a million tokens
SYSTEM = {"role": "system", "content": "You help the staff of a furniture shop. Give only the answer."}
ITEMS = ["oak table", "desk lamp", "sofa bed", "bookcase", "wool rug", "bar stool", "wardrobe", "office chair"]
TICKETS = {
    "billing": ["I was charged twice for the {}", "The invoice for my {} shows the wrong VAT"],
    "delivery": ["My {} has not arrived yet", "The courier left the {} at another address"],
    "returns": ["I want to send the {} back", "The {} came scratched, please take it back"],
}
dice = random.Random(1)


def ticket():
    team = dice.choice(list(TICKETS))
    text = dice.choice(TICKETS[team]).format(dice.choice(ITEMS))
    question = f'Which team takes ticket {dice.randint(1000, 9999)}: billing, delivery or returns? "{text}."'
    return question, team, [other for other in TICKETS if other != team]


def order_number():
    order, phone = dice.randint(10000, 99999), dice.randint(100000, 999999)
    mail = f"About the {dice.choice(ITEMS)}, order {order}: call me on {phone} before you come."
    return f'Copy the order number out of this mail. "{mail}"', order, [phone]


def due_date():
    start, days = date(2026, 1, 1) + timedelta(dice.randrange(360)), dice.choice([14, 30, 45, 60, 90])
    question = f"An invoice dated {start} is payable within {days} days. On which date is it due?"
    return question, start + timedelta(days), [start + timedelta(days + slip) for slip in (-2, -1, 1, 2, 30)]


def refund():
    count, price, off, fee = dice.randint(3, 9), 20 * dice.randint(2, 30), dice.choice([5, 15, 35]), dice.randint(6, 19)
    back = dice.randint(2, count - 1)
    question = (
        f"A customer bought {count} of the {dice.choice(ITEMS)} at {price} euros each, with {off}% off, and returns "
        f"{back}. We keep {fee} euros for each returned piece. How many euros do we refund?"
    )
    right = back * (price * (100 - off) // 100 - fee)
    return question, right, [right + slip for slip in (fee, -fee, back * fee, 10, -10, back * price * off // 100)]


# Each model's chance of being right, and the tokens that it spends on thinking.
KINDS = {
    ticket: ((0.97, 0.98, 0.98), 20),
    order_number: ((0.99, 0.99, 0.99), 15),
    due_date: ((0.55, 0.93, 0.95), 60),
    refund: ((0.25, 0.55, 0.93), 90),
}


def main():
    calls, golds = [], {}
    while len(golds) < 800:
        kind = dice.choices(list(KINDS), [35, 25, 22, 18])[0]
        question, right, wrong = kind()
        if question in golds:
            continue
        golds[question] = right
        (chances, thinking), hardness = KINDS[kind], dice.random()
        for (model, (rate_in, rate_out)), chance in zip(PRICES.items(), chances, strict=True):
            luck = hardness if dice.random() < 0.6 else dice.random()  # the models tend to fail on the same requests
            answer = str(right if luck < chance else dice.choice(wrong))
            read, written = 25 + len(question) // 4, round(thinking * dice.uniform(0.6, 1.4))
            calls.append(
                {
                    "id": f"call-{len(calls) + 1}",
                    "call_type": "acompletion",
                    "status": "success",
                    "model": model,
                    "messages": [SYSTEM, {"role": "user", "content": question}],
                    "response": {"choices": [{"message": {"role": "assistant", "content": answer}}]},
                    "prompt_tokens": read,
                    "completion_tokens": written,
                    "response_cost": round((read * rate_in + written * rate_out) / 1e6, 10),
                }
            )
    folder = Path(__file__).parent
    lines = "".join(json.dumps(call) + "\n" for call in calls)
    (folder / "litellm.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
    with (folder / "answers.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("question", "answer"), *golds.items()])


if __name__ == "__main__":
    main()
