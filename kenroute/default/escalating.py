"""The default policy with a model to escalate to. What the local one could only serve with a caveat goes there."""

from collections.abc import Mapping

from kenroute.errors import InputError
from kenroute.models.prices import Price
from kenroute.models.providers import FORMS, is_same_model, model_entry
from kenroute.records import Json, without

LARGE = "large"
_SURE_FORM = {"min_logprob": {"at_least": -2.3}}  # of a tool call or JSON: no token had under one chance in ten
_WORTH_TRYING = {"at_least": 0.3}  # `confidence` below this seldom ends in a verified answer


def large_entry(given: str, prices: Mapping[str, Price]) -> Json:
    entry = model_entry(given)
    if "name" in entry and "url" not in entry:
        raise InputError(f"the provider of '{given}' is not known. {FORMS}")
    if "hf" in entry:
        entry["quantize"] = "auto"
    if named := [name for name in prices if name == given] or [name for name in prices if is_same_model(name, given)]:
        entry["price"] = prices[named[0]].model_dump(exclude_none=True)
    return entry


def add_escalation(plain: Json, models: Mapping[str, Json]) -> None:
    """Changes the default policy, in its plain form. Each later model takes over when the one before it fails."""
    routes = {route["name"]: route for route in plain["routes"]}
    fact, readers = routes["fact"], [routes["grounded"], routes["pasted"]]
    for route in readers:
        route["verify"] = {"any": [route["verified_if"], {"structured": {"at_least": 1}, **_SURE_FORM}]}
    routes["structured"] |= {"verify": _SURE_FORM, "never_verified": True}
    routes["open"]["when"] |= {"structured": {"below": 1}, "claims": {"below": 0.5}}
    fact["verify"] = fact.pop("verified_if")
    fact["when"] |= {"confidence": _WORTH_TRYING, "time_sensitive": fact["verify"].pop("time_sensitive")}
    if fact.get("never_verified"):
        plain["routes"].remove(fact)

    for name, entry in models.items():
        plain["models"][name] = entry
        # The policy's prompt and limits are for the local model.
        own: Json = {"model": name}
        if not entry.keys() & {"hf", "gguf"}:
            own["generation"] = {"system": None, "max_tokens": None, "temperature": None}
        for route in readers:
            kept = without(route, ["verify", "if_rejected", "generation"])
            plain["routes"].append(kept | own | {"name": f"{route['name']}-{name}"})
        plain["routes"].append(own | {"name": name})
