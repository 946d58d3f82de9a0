"""Made-up runs whose true chances of success are known, shaped like a recording of three local routes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit

from kenroute.cascades.needs import Draft, Reading
from kenroute.evaluation.run import Finding, Run, RunRow
from kenroute.policies.fingerprints import route_fingerprint, signal_fingerprint
from kenroute.policies.loading import parse_policy
from kenroute.signals.signal import Key

POLICY = {
    "models": {"small": {"hf": "made-up/small"}, "large": {"hf": "made-up/large"}},
    "retrievers": {"docs": {}},
    "gate": {"layout": "shared"},
    "routes": [
        {"name": "direct", "model": "small", "verify": {"glu": {"at_least": -0.1}}},
        {"name": "grounded", "model": "small", "retriever": "docs", "when": {"retrieval_score": {"at_least": 0.5}}},
        {"name": "strong", "model": "large"},
    ],
}


@dataclass
class Made:
    folder: Path
    chances: dict[str, np.ndarray]  # by route: each row's true chance of a right answer


def make_run(
    folder: Path,
    rows: int,
    *,
    seed: int = 0,
    width: int = 40,
    skill: float = 1.0,
    ease: float = 0.0,
    policy: dict | None = None,
    question: str = "Question {seed}-{n}?",
    repeats: int = 1,
) -> Made:
    """`width` is the hidden states' size. `skill` scales what the signals know, and `ease` shifts every logit."""
    rng, run = np.random.default_rng(seed), Run(folder)
    run.policy = parse_policy(policy or POLICY, folder, needs_profile=False)
    known, covered, luck = rng.normal(size=rows), rng.random(rows) < 0.5, rng.normal(size=(3, rows))
    logits = {
        "direct": ease - 1.0 + 1.5 * known + luck[0],
        "grounded": ease + np.where(covered, 0.8, -1.8) + 0.8 * known + luck[1],
        "strong": ease + 0.3 + 1.2 * known + luck[2],
    }
    logits = {route.name: logits[route.name] for route in run.policy.routes}
    tokens = rng.integers(8, 40, rows).astype(float)

    def seen(truth: np.ndarray, noise: float = 1.0) -> np.ndarray:
        return skill * truth + noise * rng.normal(size=rows)

    def state() -> np.ndarray:
        return np.outer(seen(known), np.cos(np.arange(width)) * 2 / np.sqrt(width)) + rng.normal(size=(rows, width))

    trunk, search = {"prompt": tokens * 7e-4}, {"search:docs": tokens * 5e-5}
    quick, assessment = trunk | {"gate:quick": np.full(rows, 1e-3)}, trunk | {"gate:assessment": np.full(rows, 0.015)}
    signals = {
        Key("query_tokens"): (tokens, {}),
        Key("first_token_entropy"): (np.exp(-0.3 * seen(known)), quick),
        Key("first_token_state"): (state(), quick),
        Key("query_state"): (state(), trunk),
        Key("p_yes_map"): (rng.random((rows, 6, 2 + width // 30)), assessment),
        **{Key(name): (rng.random(rows), assessment) for name in ("internal_confidence", "p_yes", "p_yes_mean")},
        Key("retrieval_score", "docs"): (np.tanh(0.3 + 0.4 * seen(covered, 0.3)), search),
    }
    for route, logit in logits.items():
        signals |= {Key(name, route): (-0.1 * np.exp(-0.2 * seen(logit)), {}) for name in ("glu", "mean_logprob")}
    work = {
        "direct": trunk | {"answer:direct": np.full(rows, 0.004)},
        "grounded": search | {"answer:grounded": (tokens + 40) * 7e-4},
        "strong": {"answer:strong": (tokens + 5) * 3.4e-3},
    }

    def costs(units: dict, n: int) -> dict[str, float]:
        return {unit: float(cost[n]) for unit, cost in units.items()}

    run.routes = {route.name: route_fingerprint(run.policy, route, None) for route in run.policy.routes}
    run.signals = {key: signal_fingerprint(run.policy, key, None) for key in signals}
    run.save_manifest()
    listed = [
        RunRow(
            f"{n}-{r}",
            str(n),
            str(n),
            [{"role": "user", "content": question.format(seed=seed, n=n)}],
            None,
            ["right"],
            "ab"[n % 2],
        )
        for r in range(repeats)
        for n in range(rows)
    ]
    run.set_rows("made-up", listed)
    right = {route: rng.random(rows) < expit(logit) for route, logit in logits.items()}
    for start in range(0, rows, 500):
        findings = []
        for n in range(start, min(start + 500, rows)):
            readings = {key: Reading(values[n], costs(units, n)) for key, (values, units) in signals.items()}
            findings.append(Finding(str(n), readings, seconds={unit: 9 * c for unit, c in costs(quick, n).items()}))
            for route in logits:
                draft = Draft("right" if right[route][n] else "wrong", work=costs(work[route], n))
                findings.append(Finding(str(n), {}, route, draft, {unit: 9 * c for unit, c in draft.work.items()}))
        run.add(findings)
    run.add_grades({run.basis(row, route): bool(right[route][int(row.query)]) for row in listed for route in logits})
    return Made(folder, {route: expit(logit) for route, logit in logits.items()})
