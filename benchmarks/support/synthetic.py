"""Made-up runs, shaped like a recording of three local routes."""

from pathlib import Path

import numpy as np
from scipy.special import expit

from kenroute.cascades.needs import Draft, Reading, fixed
from kenroute.evaluation.runs.run import Finding, Run, RunRow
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


def make_run(
    folder: Path,
    rows: int,
    *,
    seed: int = 0,
    width: int = 40,
    skill: float = 1.0,
    ease: float = 0.0,
    policy: dict = POLICY,
    question: str = "Question {seed}-{n}?",
    repeats: int = 1,
) -> Path:
    """`width` is the hidden states' size. `skill` scales what the signals know, and `ease` shifts every logit."""
    rng = np.random.default_rng(seed)
    known, covered, luck = rng.normal(size=rows), rng.random(rows) < 0.5, rng.normal(size=(3, rows))
    logits = {
        "direct": ease - 1.0 + 1.5 * known + luck[0],
        "grounded": ease + np.where(covered, 0.8, -1.8) + 0.8 * known + luck[1],
        "strong": ease + 0.3 + 1.2 * known + luck[2],
    }
    logits = {route["name"]: logits[route["name"]] for route in policy["routes"]}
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

    right = {route: rng.random(rows) < expit(logit) for route, logit in logits.items()}
    questions = [question.format(seed=seed, n=n) for n in range(rows)]
    return write_run(folder, policy, questions, signals, work, right, repeats)


def write_run(
    folder: Path, policy: dict, questions: list[str], signals: dict, work: dict, right: dict, repeats: int = 1
) -> Path:
    """`signals` maps keys to (values, work). `work` and `right` are by route. Work maps units to each row's cost."""

    def costs(units: dict, n: int, scale: float = 1.0) -> dict[str, float]:
        return {unit: scale * float(cost[n]) for unit, cost in units.items()}

    run = Run(folder)
    run.policy = parse_policy(policy, folder, needs_profile=False)
    run.routes = {route.name: route_fingerprint(run.policy, route, None) for route in run.policy.routes}
    run.signals = {key: signal_fingerprint(run.policy, key, None) for key in signals}
    run.save_manifest()
    rows = [
        RunRow(f"{n}-{repeat}", str(n), str(n), [{"role": "user", "content": text}], None, ["right"], "ab"[n % 2])
        for repeat in range(repeats)
        for n, text in enumerate(questions)
    ]
    run.set_rows("made-up", rows)
    for start in range(0, len(questions), 500):
        findings = []
        for n in range(start, min(start + 500, len(questions))):
            readings = {
                key: Reading(values[n], spent=fixed(costs(units, n))) for key, (values, units) in signals.items()
            }
            findings.append(Finding(str(n), readings))
            for route in right:
                draft = Draft("right" if right[route][n] else "wrong", spent=fixed(costs(work[route], n)))
                findings.append(Finding(str(n), {}, route, draft, seconds=costs(work[route], n, 10)))
        run.add(findings)
    run.add_grades({run.grade_key(row, route): bool(right[route][int(row.query)]) for row in rows for route in right})
    return folder
