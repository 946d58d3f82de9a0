"""Policies whose tiers are all URLs, so that no model is loaded."""

import json

PRICE = {"input_per_million": 1000, "output_per_million": 2000}  # a scripted answer of 10 + 5 tokens costs 0.02
SURE = {"mean_logprob": {"at_least": -0.5}}


def write_policy(folder, tiers, verified=(), **keys):
    """One route for each tier, in order. `tiers` maps a name to a URL, or to the tier's keys."""
    specs = {name: {"url": tier} if isinstance(tier, str) else tier for name, tier in tiers.items()}
    policy = {
        "cost_unit": "usd",
        "models": {name: {"name": f"{name}-model", "price": PRICE, **spec} for name, spec in specs.items()},
        "routes": [{"name": name, "model": name} | ({"verify": SURE} if name in verified else {}) for name in tiers],
    }
    path = folder / "policy.yaml"
    path.write_text(json.dumps(policy | keys))
    return path


def noting(seen, result=None):
    """An async callback that appends its argument to a list."""

    async def note(item):
        seen.append(item)
        return result

    return note
