"""Fits the default policy's profile, and prints what its thresholds would do on left-out rows.

python -m benchmarks.everyday.fit fit.jsonl WORK_FOLDER
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict

from benchmarks.everyday import data
from benchmarks.support.reporting import write_jsonl
from kenroute.cascades.live import read_together
from kenroute.cascades.plan import FACTUAL
from kenroute.cascades.ticket import Ticket
from kenroute.evaluation import record
from kenroute.evaluation.fitting.heads import Fitter
from kenroute.evaluation.runs.columns import tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import parse_query
from kenroute.policies.conditions import Condition
from kenroute.policies.fingerprints import route_fingerprint, signal_fingerprint
from kenroute.policies.loading import load_policy, save_policy
from kenroute.signals.profile import CLIP, LinearHead, Profile
from kenroute.signals.signal import Key

ROUTES = ("easy-fact", "fact")
STATES = (Key("query_state"), Key("first_token_state"))
BEFORE = (Key("first_token_entropy"), Key("first_token_shape"), Key("query_logprob"), *STATES)
AFTER = ("mean_logprob", "min_logprob", "logprob_shape", "glu", "question_overlap", "answer_state")


def recording_policy(policy):
    """The routes for questions of fact, ending where `verify_after` reads them."""
    limit = policy.route("fact").verify_after
    bare = {"when": Condition(), "verify": Condition(), "verified_if": Condition(), "verify_after": None}
    return policy.changed(
        routes=tuple(policy.route(name).model_copy(update=bare) for name in ROUTES),
        generation=policy.generation.model_copy(update={"max_tokens": limit}),
        gate=policy.gate.model_copy(update={"profile": None}),
    )


def gate_states(bench, rows, path):
    if not path.exists():
        readings = read_together(STATES, [Ticket(parse_query(row["messages"]), bench=bench) for row in rows])
        np.save(path, [np.concatenate([found[key].value for key in STATES]) for found in readings])
    return np.load(path)


def factual_head(table, others, is_trivia):
    """Everyday questions of fact weigh as much as the quiz questions, and both together as much as the rest."""
    asked = table.signals[STATES[0]].present
    facts, quiz = table.features(STATES)[asked], is_trivia[asked]
    x, y = np.concatenate([facts, others]), np.r_[np.ones(len(facts)), np.zeros(len(others))]
    weights = np.r_[len(others) / 2 / np.where(quiz, quiz.sum(), (~quiz).sum()), np.ones(len(others))]
    mean, scale = x.mean(0), x.std(0)
    z, model = np.clip((x - mean) / scale, -CLIP, CLIP), LogisticRegression(C=0.02, max_iter=1000)
    folds = KFold(10, shuffle=True, random_state=0)
    left_out = cross_val_predict(model, z, y, cv=folds, method="predict_proba", params={"sample_weight": weights})[:, 1]
    groups = {
        "quiz": left_out[: len(facts)][quiz],
        "everyday": left_out[: len(facts)][~quiz],
        "other": left_out[y == 0],
    }
    print(f"factual: AUROC {roc_auc_score(y, left_out):.3f}; at 0.5 or more:")
    print(*(f"  {name} {(p >= 0.5).sum()} of {len(p)}" for name, p in groups.items()), sep="\n")
    model.fit(z, y, sample_weight=weights)
    sizes, weight = (x.shape[1] // 2,) * 2, model.coef_[0].astype(np.float32)
    head = LinearHead(
        STATES, sizes, (None, None), float(model.intercept_[0]), np.zeros(0, np.int32), mean, scale, weight
    )
    return head, left_out


def show(name, scores, correct, is_trivia):
    known = ~np.isnan(scores)
    print(f"{name}: AUROC {roc_auc_score(correct[known & is_trivia], scores[known & is_trivia]):.3f} on TriviaQA")
    for threshold in (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9):
        kept = [known & rows & (np.nan_to_num(scores) >= threshold) for rows in (is_trivia, ~is_trivia)]
        print(f"  {threshold}: quiz, everyday:", *(f"{correct[rows].sum()}/{rows.sum()}" for rows in kept))


def fit(bench, run, others):
    table, policy, identity = tabulate(run), bench.policy, bench.identity
    is_trivia = np.array([row.id.startswith("triviaqa") for row in table.rows])
    heads, left_out, targets = {}, {}, {FACTUAL: ROUTES[0]}
    heads[FACTUAL], left_out[FACTUAL] = factual_head(table, others, is_trivia)
    wanted = {Key("confidence"): (ROUTES[0], BEFORE)}
    wanted |= {Key("answer_confidence", route): (route, [Key(name, route) for name in AFTER]) for route in ROUTES}
    for key, (route, inputs) in wanted.items():
        fitted = Fitter(table, table.routes[route].graded).linear(route, inputs)
        heads[key], left_out[key], targets[key] = fitted.head, fitted.left_out, route
        show(key, fitted.left_out, table.routes[route].correct, is_trivia)
    # `factual` has already said that the query is of the fitted kind.
    heads[Key("confidence")] = replace(heads[Key("confidence")], limits=(None,) * len(BEFORE))
    return Profile(
        heads,
        targets,
        routes={name: route_fingerprint(policy, policy.route(name), identity) for name in ROUTES},
        signals={key: signal_fingerprint(policy, key, identity) for head in heads.values() for key in head.inputs},
        grader=run.grading.grader,
        traits=("system prompt", "history"),
        questions=np.unique(table.groups),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--limit", type=int, default=300, help="TriviaQA rows")
    options = parser.parse_args()
    work, (facts, others) = options.work, data.written()
    work.mkdir(exist_ok=True)
    bench = Workbench(load_policy("default", needs_profile=False))
    save_policy(recording_policy(bench.policy), work / "recording.yaml")
    rows = facts + data.trivia(options.questions, options.limit)
    write_jsonl(work / "questions.jsonl", rows)
    record(work / "questions.jsonl", policy=work / "recording.yaml", out=work / "run", signals=["glu", "answer_state"])
    states = gate_states(bench, others, work / "others.npy")
    fit(bench, Run.open(work / "run"), states).save(bench.policy.gate.profile)


if __name__ == "__main__":
    main()
