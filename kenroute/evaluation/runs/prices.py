"""Price files, and a run read under other prices than it was recorded with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kenroute.errors import InputError, PolicyError, suggest
from kenroute.evaluation.runs.run import Run
from kenroute.models.specs import Price
from kenroute.policies.fingerprints import route_fingerprint
from kenroute.policies.yaml_text import parse_yaml
from kenroute.storage import PathLike
from kenroute.textfiles import read_text

Prices = PathLike | Mapping[str, Any]
_MAX_BYTES = 1_000_000
_FORM = '{"MODEL": {"input_per_million": 0.15, "output_per_million": 0.6}}'


def read_prices(given: Prices) -> dict[str, Price]:
    """Dollars a million tokens, by model, from a JSON or YAML file or a mapping."""
    name, plain = ("prices", given) if isinstance(given, Mapping) else (str(given), _loaded(Path(given)))
    if not isinstance(plain, Mapping) or not plain:
        raise InputError(f"{name} holds no prices; give them as {_FORM}")
    prices = {}
    for model, price in plain.items():
        try:
            prices[str(model)] = Price.model_validate(price)
        except InputError as error:
            raise InputError(f"{name}: {model}: {error}. Give prices as {_FORM}") from None
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, (model, *fault["loc"])))
            raise InputError(f"{name}: {place}: {fault['msg']}. Give prices as {_FORM}") from None
    return prices


def no_price(model: str) -> InputError:
    return InputError(
        f"no price is known for model '{model}', so it would count as free. Give --prices a file such as {_FORM}, "
        "with zeros if it is free"
    )


def price_file(given: Prices | None) -> Path | None:
    return None if given is None or isinstance(given, Mapping) else Path(given)


def reprice(run: Run, prices: Mapping[str, Price], notes: list[str]) -> None:
    """A model goes by the policy's name for it, or by its own. Nothing is written to the run."""
    policy = run.policy
    if policy.cost_unit != "usd":
        raise InputError(f"{run.folder} counts costs in {policy.cost_unit}; prices need a policy with cost_unit: usd")
    found = {key: prices.get(key) or prices.get(spec.model_name or "") for key, spec in policy.models.items()}
    new = {key: policy.models[key].changed(price=price) for key, price in found.items() if price}
    if not new:
        first = next(iter(prices))
        raise InputError(
            f"the prices name no model of {run.folder}, such as '{first}'; {suggest(first, policy.models)}"
        )
    if kept := [key for key, spec in policy.models.items() if key not in new and not spec.in_process]:
        notes.append(f"the prices leave out {', '.join(kept)}, which keep the run's own")
    run.use(policy.changed(models=policy.models | new), repriced=new.keys())
    for route in run.policy.all_routes:
        if route.model not in new:
            continue
        run.routes[route.name]["price"] = route_fingerprint(run.policy, route, None)["price"]
        drafts = (run.draft(row, route.name) for row in run.rows)
        if count := sum(bool(draft and draft.has_fixed_cost) for draft in drafts):
            notes.append(f"{count:,} answers of route {route.name} have no token counts, so they keep their old cost")


def _loaded(path: Path) -> Any:
    text = read_text(path, _MAX_BYTES).replace("\t", " ")  # JSON may be indented by tabs, and YAML may not
    try:
        return parse_yaml(text.encode(), str(path))[0]
    except PolicyError as error:
        raise InputError(f"{error}. Give prices in JSON or YAML, as {_FORM}") from None
