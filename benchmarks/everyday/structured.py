"""Ten schemas, each with ten requests whose right reply is known. The last three are offered as tools."""

import json
import random

from kenroute.default.requests import as_messages

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
NAMES = ["Amara", "Bruno", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ines", "Jonas"]
CITIES = ["Oslo", "Lima", "Porto", "Accra", "Kyoto", "Perth", "Quito", "Turin", "Delhi", "Leeds"]
GOODS = ["apples", "pencils", "towels", "candles", "lemons", "bricks", "spoons", "socks", "eggs", "mugs"]
MONTHS = ["January", "February", "March", "April", "May", "June"]
REVIEWS = {
    "positive": ["I love it.", "Not bad at all, I'd buy it again.", "Works better than I hoped.", "Worth every cent."],
    "negative": ["It broke in a day.", "I wanted to like it, but no.", "Save your money.", "Slow and very loud."],
    "neutral": ["It arrived on Tuesday.", "The box is blue.", "It has two buttons."],
}
TICKETS = {
    "billing": ["I was charged twice.", "Please resend my invoice.", "My refund is missing.", "My card was declined."],
    "technical": ["The app crashes at start.", "The page shows error 500.", "Sync has stopped working."],
    "shipping": ["My parcel is late.", "It went to the wrong address.", "Where is the courier?"],
}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def labelled(examples, number):
    return [(text, label) for label, texts in examples.items() for text in texts][number]


def cases(number, rng):
    """By name: the schema, a request, and the right reply."""
    (name, other), (city, second), goods = rng.sample(NAMES, 2), rng.sample(CITIES, 2), rng.sample(GOODS, 3)
    age, count, day, month = rng.randint(18, 80), rng.randint(2, 9), rng.randint(13, 28), rng.randint(1, 6)

    def one(*texts):
        return texts[number % len(texts)]

    yield "person", record(name=TEXT, age=WHOLE), one(
        f"{name} is {age} years old.", f"Last week {name} turned {age}.", f"{name}, {age}, owns {count} cats."
    ), {"name": name, "age": age}  # fmt: skip
    review, mood = labelled(REVIEWS, number)
    yield "review", record(sentiment={"enum": list(REVIEWS)}), f"Review: {review}", {"sentiment": mood}
    ticket, team = labelled(TICKETS, number)
    yield "ticket", record(team={"enum": list(TICKETS)}), f"Route this ticket: {ticket}", {"team": team}
    yield "shopping", record(items={"type": "array", "items": TEXT}), one(
        f"We need {goods[0]}, {goods[1]} and {goods[2]}.", f"Buy {goods[0]} and {goods[1]}, but no {goods[2]}."
    ), {"items": one(goods, goods[:2])}  # fmt: skip
    yield "event", record(city=TEXT, date={"type": "string", "format": "date"}), one(
        f"The fair is in {city} on {day} {MONTHS[month - 1]} 2027.", f"{city}, {MONTHS[month - 1]} {day}, 2027"
    ), {"city": city, "date": f"2027-{month:02}-{day}"}  # fmt: skip
    yield "order", record(buyer=TEXT, line=record(product=TEXT, quantity=WHOLE)), one(
        f"{name} ordered {count} {goods[0]}.", f"{other} sold {count} {goods[0]} to {name}."
    ), {"buyer": name, "line": {"product": goods[0], "quantity": count}}  # fmt: skip
    yield "rsvp", record(attending={"type": "boolean"}, guests={"type": ["integer", "null"]}), one(
        f"Yes, I'll come, with {count} guests.", "Count me in. I don't know yet how many guests I'll bring."
    ), {"attending": True, "guests": one(count, None)}  # fmt: skip
    yield "get_weather", record(city=TEXT), one(
        f"What's the weather in {city}?", f"Do I need an umbrella in {city} today?", f"Is it cold in {city} now?"
    ), {"city": city}  # fmt: skip
    yield "set_timer", record(minutes=WHOLE), one(
        f"Set a timer for {age} minutes.", f"Timer, {count} min please.", f"Start a timer for {count} hours."
    ), {"minutes": one(age, count, 60 * count)}  # fmt: skip
    yield "find_flights", record(origin=TEXT, destination=TEXT), one(
        f"Find flights from {city} to {second}.", f"I need to fly to {second}. I'm in {city}."
    ), {"origin": city, "destination": second}  # fmt: skip


def requests(seed):
    rng, rows = random.Random(seed), []
    for number in range(10):
        found = list(cases(number, rng))
        tools = [{"type": "function", "function": {"name": n, "parameters": schema}} for n, schema, *_ in found[7:]]
        for at, (name, schema, text, right) in enumerate(found):
            form = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
            settings = {"tools": tools} if at >= 7 else {"response_format": form}
            row = {"id": f"{name}-{number}", "messages": as_messages(text), "settings": settings | {"max_tokens": 100}}
            rows.append(row | {"schema": schema, "right": right})
    return sorted(rows, key=lambda row: row["id"])


def reply_of(row, result):
    """The JSON that was served, or None where a tool's request got another tool, several or none."""
    if "tools" not in row["settings"]:
        return json.loads(result["answer"])
    calls = result["tool_calls"]
    return json.loads(calls[0]["arguments"]) if [call["name"] for call in calls] == [row["id"][:-2]] else None


def is_right(row, result):
    return json.dumps(reply_of(row, result), sort_keys=True).lower() == json.dumps(row["right"], sort_keys=True).lower()
