"""The models that `tune` chooses among, with their servers and prices: from the log, the options and the table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import nnls

from kenroute.errors import InputError, known
from kenroute.evaluation.edits import Edits
from kenroute.evaluation.sources.questions.outcomes import COUNTS, UNNAMED
from kenroute.models.prices import Price
from kenroute.models.providers import (
    ELSEWHERE,
    FORMS,
    family_of,
    is_same_model,
    label_of,
    logged_entry,
    model_entry,
    names_server,
)
from kenroute.records import Json, Usage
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
        self.unfillable: set[int] = set()  # the rows that lack the answer of a model with no known server

    def add_logged(self, without: Sequence[str]) -> None:
        dropped = {self.known(name, self.logged, "logged model") for name in without}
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
                entry.pop("api_key_env", None)
                entry |= {"url": url, "name": self._model_of(name)}
                if api_key_env:
                    entry["api_key_env"] = api_key_env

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
            elif "name" in entry and (fitted := self._logged_price(name, entry.get("price"))):
                entry["price"] = fitted
        if unknown := [name for name, entry in self.models.items() if "name" in entry and "price" not in entry]:
            raise InputError(
                f"no price is known for {', '.join(unknown)}. Give --prices a JSON or YAML file such as "
                f'{{"{unknown[0]}": {{"input_per_million": 0.5, "output_per_million": 2}}}}'
            )
        return taken

    def _logged_price(self, name: str, listed: Json | None) -> Json | None:
        calls = [call for call in self._outcomes(name) if {"cost", "input_tokens", "output_tokens"} <= call.keys()]
        if not calls:
            return None
        usages, costs = [Usage(**{k: call.get(k, 0) for k in COUNTS}) for call in calls], [c["cost"] for c in calls]
        if listed and abs(sum(map(Price(**listed).of, usages)) - sum(costs)) <= _PRICE_SLACK * sum(costs):
            return None
        tokens = np.array([[u.input_tokens - u.cached_tokens, u.output_tokens, u.cached_tokens] for u in usages]) / 1e6
        rates = nnls(tokens, np.array(costs))[0]
        names = ["input_per_million", "output_per_million", *(["cached_per_million"] if tokens[:, 2].any() else [])]
        price = {key: float(f"{rate:.4g}") for key, rate in zip(names, rates, strict=False)}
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
            price = self.models[name].get("price", {})
            return price.get("input_per_million", 0) + price.get("output_per_million", 0)

        names = sorted(self.models, key=rate)
        models = {label_of(n): ({"url": NO_URL} if "name" in self.models[n] else {}) | self.models[n] for n in names}
        routes = [{"name": label_of(name), "model": label_of(name)} for name in names if name in self.candidates]
        return {"version": 2, "cost_unit": "usd", "models": models, "routes": routes}
