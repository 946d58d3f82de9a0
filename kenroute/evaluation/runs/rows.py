"""A question file's rows as a run holds them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kenroute.cascades.costs import price
from kenroute.errors import InputError, suggest
from kenroute.evaluation.runs.entries import has_tokens
from kenroute.evaluation.runs.run import Grading, RunRow
from kenroute.evaluation.runs.spending import USUAL_ANSWER, answer_cost
from kenroute.evaluation.sources.conversations import in_common
from kenroute.evaluation.sources.questions.outcomes import UNNAMED, LoggedOutcome
from kenroute.evaluation.sources.questions.rows import Row
from kenroute.grading.words import ungradable
from kenroute.measures.case import Spend
from kenroute.measures.workbench import Workbench
from kenroute.messages.queries import parse_query
from kenroute.models.providers import is_same_model
from kenroute.models.remote.tokens import estimate_tokens
from kenroute.policies.schema import Policy
from kenroute.records import Json, Passage, Usage, without
from kenroute.storage import digest
from kenroute.telling import Note

_ORIGIN = ("model", "provider")  # the fields of an outcome that a run does not keep


def run_rows(given: Sequence[Row], policy: Policy, grading: Grading, note: Note) -> list[RunRow]:
    """The rows that can be graded. The others are named, and cost nothing."""
    names, routes = [route.name for route in policy.all_routes], _routes_by_name(policy)
    rows: list[RunRow] = []
    skipped, repeats = [], Counter[str]()
    replaced = Counter[tuple[str, str | None]]()
    for row in given:
        by_route = {routes[name]: logged for name, logged in row.outcomes.items() if name in routes}
        by_route |= {name: logged for name, logged in row.outcomes.items() if name in names}
        outcomes = {}
        for route, logged in by_route.items():
            if _is_by(logged, route, policy):
                outcomes[route] = without(vars(logged), _ORIGIN)
            else:
                replaced[route, logged.model] += 1
        if why := row.error or _ungradable(row, outcomes, names, grading):
            skipped.append(why)
            continue
        query = parse_query(row.query, row.documents)
        messages = [message.to_openai() for message in query.messages]
        if rows and (count := in_common(messages, rows[-1].messages)):
            messages[:count] = rows[-1].messages[:count]
        documents = None if query.documents is None else list(map(_stored, query.documents))
        name = digest([messages, documents, row.settings] if row.settings else [messages, documents])
        repeats[name] += 1
        key = f"{name}-{repeats[name]}"
        known = (list(row.answers), row.set, outcomes, dict(row.settings), row.conversation, row.time)
        rows.append(RunRow(key, name, row.id, messages, documents, *known))
    strangers = sorted({name for row in given for name in row.outcomes} - {*routes, UNNAMED})
    if strangers:
        note(f"the policy has no route '{strangers[0]}', so its outcomes are ignored; {suggest(strangers[0], names)}")
    for (route, model), count in replaced.most_common(10):
        note(f"logged answers of route {route} that are not used, since they were by {model}: {count:,}")
    if not rows:
        raise InputError(f"none of the {len(given):,} rows can be used. {skipped[0]}")
    if skipped:
        note(f"{len(skipped):,} of {len(given):,} rows are left out:")
        for why in skipped[:10]:
            note(f"  {why}")
        if len(skipped) > 10:
            note("  ...")
    return rows


def _stored(passage: Passage) -> Json:
    """Its metadata reaches no model, and so does not tell two rows apart."""
    return without(vars(passage), ["metadata"])


def _is_by(logged: LoggedOutcome, route: str, policy: Policy) -> bool:
    """A route keeps its name when it is given another model."""
    key = policy.model_of(route)
    return logged.model is None or is_same_model(logged.model, policy.models[key].model_name or key)


def _routes_by_name(policy: Policy) -> dict[str, str]:
    """An outcome goes by its route, or by its model: the policy's name for it, or its own."""
    plain = [route for route in reversed(policy.all_routes) if route.retriever is None]  # so a model's first route wins
    own = {name: route.name for route in plain if (name := policy.models[route.model].model_name)}
    return own | {route.model: route.name for route in plain} | {route.name: route.name for route in policy.all_routes}


def _ungradable(row: Row, outcomes: Json, routes: Sequence[str], grading: Grading) -> str | None:
    if grading.reference:
        bare = [name for name, logged in outcomes.items() if logged["answer"] is None and not logged["tool_calls"]]
        why = f"agreement needs the text of outcomes.{bare[0]}; add its `answer`" if bare else None
    elif all(outcomes.get(name, {}).get("correct") is not None for name in routes):
        why = None
    else:
        why = ungradable(grading.grader, row.answers)
    return why and f"line {row.line}: {why}"


def with_costs(row: RunRow, bench: Workbench) -> RunRow:
    """Tokens are priced when they are read. A logged outcome that this cannot be done for gets its cost now."""
    policy, outcomes = bench.policy, {}
    for name, logged in row.outcomes.items():
        route, cost = policy.route(name), logged["cost"]
        estimated = cost is None and not has_tokens(logged)
        if estimated:
            length = USUAL_ANSWER
            if logged["answer"] is not None:  # where the policy sets no limit, the only guide
                length = estimate_tokens(logged["answer"] + str(logged["tool_calls"] or "")) + 1
            cost = answer_cost(bench, route, row, length)
        elif cost is None and policy.cost_unit == "tflop" and policy.models[route.model].parameters is None:
            cost = price(policy, Spend(route.model, Usage(logged["input_tokens"], logged["output_tokens"])), bench)
        known = {key: value for key, value in logged.items() if value is not None or key in ("correct", "answer")}
        outcomes[name] = known | {"cost": cost, "estimated": estimated}
    return replace(row, outcomes=outcomes)
