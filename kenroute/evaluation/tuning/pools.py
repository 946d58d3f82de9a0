"""The models that `tune` chooses among, with their servers and prices: from the log, the options and the table."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import nnls

from kenroute.errors import InputError, known
from kenroute.evaluation.edits import Edits
from kenroute.evaluation.sources.questions.outcomes import COUNTS, UNNAMED
from kenroute.models.prices import Price, listing_of
from kenroute.models.providers import (
    ELSEWHERE,
    FORMS,
    family_of,
    is_same_model,
    label_of,
    logged_entry,
    model_entry,
    names_server,
    price_of,
    priced_at,
)
from kenroute.models.shutdowns import is_shut_down, shutdown_of
from kenroute.records import Json, Usage, filled, without
from kenroute.telling import Note, counted

NO_URL = "http://put-the-url-here.invalid/v1"  # no such host can exist
_RARE = 0.05  # of the rows; filling in a rarer model would cost nearly as much as if it were not in the log
_PRICE_SLACK = 0.02  # of the log's bill


class Pool:
    def __init__(self, rows: Sequence[Json], note: Note, edits: Edits) -> None:
        self._rows, self._note, self._edits = rows, note, edits
        self.logged = Counter(name for row in rows for name in row.get("outcomes", ()) if name != UNNAMED)
        self.models: dict[str, Json] = {}  # by their names in the log, or else as they were given
        self.candidates: list[str] = []  # all but a judge that is only that
        self.outdated: set[str] = set()  # by their names in the policy: the table's price has changed since the log
        self.unfillable: set[int] = set()  # the rows that lack an answer or a cost that cannot be had

    def add_logged(self, left_out: Sequence[str]) -> None:
        dropped = {self.known(name, self.logged, "logged model") for name in left_out}
        rare = [name for name, count in self.logged.items() if count < _RARE * len(self._rows)]
        if rare:
            self._note(f"left out, with under {_RARE:.0%} of the rows: {', '.join(rare[:8])}. --model brings one in")
        for name in self.logged:
            if name not in dropped and name not in rare:
                self.models[name] = self._logged_entry(name)
                self.candidates.append(name)

    def add(self, given: str, *, as_candidate: bool = True) -> str:
        """Returns its name here. A logged model keeps its logged name, and takes the server that `given` names."""
        name = self.find(given, [*self.models, *self.logged]) or given.partition("@http")[0]
        # A name that is only copied from a gateway's log, such as openai/gpt-4o, does not choose the maker's server.
        is_copied = given == name and name in self.logged and self._provider_of(name) == ELSEWHERE
        if (names_server(given) and not is_copied) or name not in (*self.models, *self.logged):
            self.models[name] = model_entry(given)
        elif name not in self.models:
            self.models[name] = self._logged_entry(name)
        if as_candidate and name not in self.candidates:
            self.candidates.append(name)
        return name

    def _logged_entry(self, name: str) -> Json:
        """A server that the user put into the last policy comes before the one that the log shows."""
        entry = logged_entry(self._model_of(name), self._provider_of(name))
        url = self._edits.models.get(label_of(name), {}).get("url")
        if url and entry.get("url", "") != self._edits.before[label_of(name)][0].get("url"):
            return logged_entry(self._model_of(name), None) | {"url": url}
        return entry

    def _outcomes(self, name: str) -> list[Json]:
        return [row["outcomes"][name] for row in self._rows if name in row.get("outcomes", ())]

    def _provider_of(self, name: str) -> str | None:
        """The one that answered all of its calls, as far as the log shows."""
        shown = {outcome.get("provider") for outcome in self._outcomes(name)}
        return shown.pop() if len(shown) == 1 else ELSEWHERE

    def _model_of(self, name: str) -> str:
        """A decision log goes by routes. This is the model that the route used most."""
        models = Counter(outcome["model"] for outcome in self._outcomes(name) if "model" in outcome)
        return models.most_common(1)[0][0] if models else name

    def _has_answer(self, row: Json, name: str) -> bool:
        if name not in row["outcomes"]:
            return False
        model = row["outcomes"][name].get("model")
        return model is None or is_same_model(model, self.models[name]["name"])

    @staticmethod
    def find(given: str, names: Any) -> str | None:
        """The name as it is, or the one other spelling of it. Two dated versions are two models."""
        if (bare := given.partition("@http")[0]) in names:
            return bare
        alike = {name for name in names if family_of(name) == family_of(given)}
        is_dated = not bare.lower().endswith(family_of(given))
        alike = {name for name in alike if not is_dated or name.endswith(bare.rpartition("/")[2])}
        if len(alike) > 1:
            raise InputError(f"'{given}' could be {' or '.join(sorted(alike))}; give the name in full")
        return alike.pop() if alike else None

    def known(self, given: str, names: Any, what: str) -> str:
        return self.find(given, names) or known(given, what, names)

    def use_gateway(self, url: str, api_key_env: str | None) -> None:
        """A gateway takes each name as the log or the user spells it. No provider's key goes to it."""
        for name, entry in self.models.items():
            if "name" in entry:
                moved = without(entry, ["api_key_env", "api"]) | {"url": url, "name": self._model_of(name)}
                self.models[name] = priced_at(moved | filled({"api_key_env": api_key_env}), price_of(entry))

    def drop_shut_down(self, prices: Mapping[str, Price], needed: Collection[str | None]) -> None:
        """A model that is given a price may be served by someone else."""
        for name in [name for name in self.candidates if name not in needed and not self.find(name, prices)]:
            if is_shut_down(self.models[name]):
                day = shutdown_of(self.models.pop(name))
                self.candidates.remove(name)
                self._note(
                    f"left out {name}, which was shut down on {day}. If you can still call it, give its --prices"
                )
        if len(self.candidates) < 2:
            raise InputError("the models to compare have been shut down; name others with --model")

    def set_prices(self, given: Mapping[str, Price]) -> dict[str, Price]:
        """The given price, else the table's if it explains the log's bill, else one fitted to that bill.

        Returns the given ones, by their names in the policy.
        """
        taken = {}
        for name, entry in self.models.items():
            aliases = (one for one in given if self.find(one, self.models) == name)
            if spelt := self.find(name, given) or next(aliases, None):
                taken[label_of(name)] = given[spelt]
                entry["price"] = given[spelt].model_dump(exclude_none=True)
            elif price := self._edits.models.get(label_of(name), {}).get("price"):
                entry["price"] = price
            elif "name" in entry and (fitted := self._logged_price(name, entry)):
                entry["price"] = fitted
        unpriced = [name for name, entry in self.models.items() if "name" in entry and not price_of(entry)]
        if unknown := [name for name in unpriced if not self._goes_by_logged_costs(name)]:
            raise InputError(
                f"no price is known for {', '.join(unknown)}. Give --prices a JSON or YAML file such as "
                f'{{"{unknown[0]}": {{"input_per_million": 0.5, "output_per_million": 2}}}}'
            )
        return taken

    def _goes_by_logged_costs(self, name: str) -> bool:
        """Such a model is never called, so the verdict needs no price. A few gaps only cost their rows."""
        gaps = {n for n, row in enumerate(self._rows) if not row["outcomes"].get(name, {}).get("cost")}
        if name not in self.candidates or len(gaps) >= _RARE * len(self._rows):
            return False
        self.unfillable |= gaps
        return True

    def _logged_price(self, name: str, entry: Json) -> Json | None:
        calls = [call for call in self._outcomes(name) if {"cost", "input_tokens", "output_tokens"} <= call.keys()]
        if not calls:
            return None
        usages, costs = [Usage(**{k: call.get(k, 0) for k in COUNTS}) for call in calls], [c["cost"] for c in calls]
        if today := price_of(entry):
            if _explain([today], usages, costs):
                return None
            if _explain(listing_of(entry["name"], entry.get("url")).prices(), usages, costs):
                self.outdated.add(label_of(name))
                self._note(f"the price of {name} has changed since the log, so its calls count at today's")
                return None
        tokens = {
            "input_per_million": [u.input_tokens - u.cached_tokens - u.cache_write_tokens for u in usages],
            "output_per_million": [u.output_tokens for u in usages],
            "cached_per_million": [u.cached_tokens for u in usages],
            "cache_write_per_million": [u.cache_write_tokens for u in usages],
        }
        names = [key for number, key in enumerate(tokens) if number < 2 or any(tokens[key])]
        rates = nnls(np.array([tokens[key] for key in names]).T / 1e6, np.array(costs))[0]
        price = {key: float(f"{rate:.4g}") for key, rate in zip(names, rates, strict=True)}
        if not any(tokens["input_per_million"]):  # every token went through the cache
            price["input_per_million"] = float(f"{price.get('cache_write_per_million', 0) / 1.25:.4g}")
        self._note(
            f"the price of {name} comes from the log's costs: ${price[names[0]]:g} and ${price[names[1]]:g} a million "
            "tokens in and out. --prices overrules it"
        )
        return price

    def check_servers(self, judge: str | None) -> None:
        """A model that must be called needs a known server. A few gaps only cost their rows."""
        for name, entry in self.models.items():
            if "name" not in entry or "url" in entry:
                continue
            gaps = {n for n, row in enumerate(self._rows) if not self._has_answer(row, name)}
            if name == judge or len(gaps) > _RARE * len(self._rows):
                why = "is the judge" if name == judge else f"has {counted(len(gaps), 'row')} to answer"
                raise InputError(
                    f"{name} {why}, and its provider is not known. Name it with --model or --judge. {FORMS}. "
                    "For a gateway, give --url"
                )
            self.unfillable |= gaps

    def policy(self) -> Json:
        """One plain route for each candidate, the cheapest first."""

        def rate(name: str) -> float:
            price = price_of(self.models[name])
            return price.input_per_million + price.output_per_million if price else 0

        names = sorted(self.models, key=rate)
        models = {label_of(n): ({"url": NO_URL} if "name" in self.models[n] else {}) | self.models[n] for n in names}
        routes = [{"name": label_of(name), "model": label_of(name)} for name in names if name in self.candidates]
        return {"version": 2, "cost_unit": "usd", "models": models, "routes": routes}


def _explain(prices: Sequence[Price], usages: Sequence[Usage], costs: Sequence[float]) -> bool:
    """Whether these prices give the log's bill, with each call at the nearest of them."""
    if any(usage.cache_write_tokens for usage in usages):
        prices = [*prices, *(price.for_an_hour() for price in prices)]
    if not prices:
        return False
    errors = np.array([[price.of(usage) for usage in usages] for price in prices]) - costs
    nearest = np.abs(errors).min(axis=0).sum()
    return bool(min(nearest, np.abs(errors.sum(axis=1)).min()) <= _PRICE_SLACK * sum(costs))
