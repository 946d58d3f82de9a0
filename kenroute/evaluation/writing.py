"""Turns a sweep's pick into a policy file that is ready to serve."""

from pathlib import Path

from kenroute.cascades.plan import Plan
from kenroute.evaluation.edits import Edits, read_edits, remember
from kenroute.evaluation.folders import POLICY, POLICY_HEADER, PROFILE, SWEEP
from kenroute.evaluation.reports.figures import Written
from kenroute.evaluation.runs.columns import Table
from kenroute.evaluation.search.candidates import gated
from kenroute.evaluation.search.certifying import upper_bound
from kenroute.evaluation.search.finishing import with_routes
from kenroute.evaluation.search.picking import Picker
from kenroute.policies.loading import parse_policy, save_policy
from kenroute.policies.schema import Caveat, Gate, Policy
from kenroute.records import Json
from kenroute.signals.registry import is_calibrated, needs_of
from kenroute.storage import adopt, is_unchanged, output


def write_policy(policy: Policy, picker: Picker, table: Table, aim: str, folder: Path, notes: list[str]) -> Written:
    """A certified policy always has a profile, which remembers the models and the index that it was certified with."""
    policy = picker.marked(policy)
    certificate, profile, tried = policy.certificate, picker.profile_for(policy), picker.tried(policy, table)
    plan, run = Plan(policy, profile), picker.table.run
    if picker.keep_routes and not certificate:  # also those that could take no row, such as one that reads documents
        idle = {name for name, drafts in run.drafts.items() if drafts and all(d.error for d in drafts.values())}
        plan = with_routes(plan, [route for route in run.policy.routes if route.name in idle], picker.table)
        policy = plan.policy
    if dropped := [route.name for route in run.policy.routes if route.abstain and route not in policy.routes]:
        notes.append(f"{POLICY} leaves out {', '.join(dropped)}: no route follows, or the profile lacks what it reads")
    if caveat := run.policy.caveat:  # without its `when`, whose signals a sweep does not fit
        policy = policy.changed(caveat=Caveat(**caveat.model_dump(exclude_unset=True, exclude={"when"})))
    gate = policy.gate.model_dump(exclude_unset=True, exclude={"profile"})
    has_profile = certificate or any(is_calibrated(key.name) for key in plan.named)
    if has_profile:
        gate["profile"] = (folder / PROFILE).resolve()
    if not policy.in_process(policy.gate_model) and not any(needs_of(k).needs_gate for k in plan.keys):
        gate.pop("model", None)  # there is no gate, so the first route answers and the others escalate
    edits = read_edits(folder, run.policy)
    policy = _with_operated_routes(policy.changed(gate=Gate.model_validate(gate)), edits, run.policy)
    used = {policy.gate_model, *(route.model for route in policy.all_routes)}
    used.add(edits.blocks.get("operations", {}).get("judge") or policy.operations.judge or policy.gate_model)
    fitted = policy.changed(models={name: spec for name, spec in policy.models.items() if name in used}).to_dict()
    source = f"{folder / POLICY} is left as it is, since its edits do not suit the new policy"
    policy = parse_policy(_without_blanks(edits.applied_to(fitted)), folder, source)
    header = f"{POLICY_HEADER} for: {aim}."
    claims = None
    if certificate:
        claims = certificate.claims()
        claims["upper_bound"] = upper_bound(certificate.answered, certificate.wrong, certificate.delta)
        seal = certificate.seal_for(policy.hash, profile.fingerprint)
        policy = policy.changed(certificate=certificate.changed(seal=seal))
        header += "\nAny edit voids the certificate."

    if (folder / POLICY).is_file() and not is_unchanged(folder / POLICY, SWEEP):
        copy = adopt(folder / POLICY, SWEEP)
        notes.append(f"your edits to {POLICY} are carried over, and the edited file is kept as {copy.name}")
    remember(folder, _without_blanks(fitted), edits)
    with output(folder / POLICY, SWEEP) as draft:
        save_policy(policy, draft, header)
        if has_profile:  # last, so that the old policy is without its own for no more than a moment
            with output(folder / PROFILE, SWEEP) as profile_draft:
                profile.save(profile_draft)
    names = [*table.routes, None]  # -1 is no route
    columns = (tried.outcomes.route, tried.outcomes.cost.tolist(), tried.outcomes.correct.tolist())
    rows = [
        {"id": row.id, "set": row.set, "route": names[route], "cost": cost, "correct": correct}
        for row, route, cost, correct in zip(table.rows, *columns, strict=True)
    ]
    return Written(POLICY, policy.hash, tried.calls(table), claims, rows)


def _with_operated_routes(policy: Policy, edits: Edits, recorded: Policy) -> Policy:
    """Shadow mode and audits name a route. It stays, behind a last route that gives way only in an outage."""
    operations = policy.operations.model_dump() | edits.blocks.get("operations", {})
    named = {operations["shadow"], (operations["audit"] or {}).get("route")}
    named -= {route.name for route in policy.routes}
    if policy.routes[-1].signal_names:
        return policy
    return policy.changed(routes=(*policy.routes, *(gated(route) for route in recorded.routes if route.name in named)))


def _without_blanks(plain: Json) -> Json:
    return {name: value for name, value in plain.items() if value not in (None, {}) or (name, value) == ("caveat", {})}
