"""The decision log: one JSON line a request, in a form that `kenroute tune` and `kenroute report` read."""

import json
import logging
import os
import threading
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from kenroute.capabilities import Capability
from kenroute.errors import KenrouteError, PolicyError
from kenroute.messages.conversation import CACHE_FIELDS
from kenroute.policies.schema import Policy
from kenroute.records import Json, Result, filled, without
from kenroute.router.operations.comparisons import Comparison
from kenroute.router.operations.requests import Ended, Ending, application_of
from kenroute.storage import make_folder

FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def line_of(kind: str, request_id: str, **fields: object) -> Json:
    return {"kenroute_log": FORMAT_VERSION, "id": request_id, "time": now(), "kind": kind, **fields}


def request_line(request: Ended, baseline: Json | None, *, text: bool) -> Json:
    query, outcome = request.query, request.outcome
    line = line_of(request.kind, request.id, policy_hash=request.policy.hash, **_described(outcome, text))
    line |= filled({"pinned": request.is_pinned, "baseline": baseline})
    if text:
        line |= filled({"application": application_of(query)})
        line["messages"] = [message.to_openai() for message in query.messages]
        line |= without(query.settings.given(), ("extra_body", "responses_body"))  # those may hold a key
        extra = query.settings.extra_body or {}
        line |= filled({"extra_body": {name: extra[name] for name in CACHE_FIELDS if name in extra}})
        if query.documents is not None:
            line["documents"] = [asdict(passage) for passage in query.documents]
        _keep_answer(line, request.policy, outcome)
    return line


def add_comparison(line: Json, mode: str, comparison: Comparison | KenrouteError, policy: Policy) -> None:
    text = "messages" in line
    if isinstance(comparison, KenrouteError):
        line[mode] = _described(comparison, text)
        return
    line[mode] = _described(comparison.outcome, text)
    line[mode] |= {"agrees": comparison.agrees, "gain": comparison.gain, "spent": comparison.spent}
    if text and mode == "audit":
        _keep_answer(line, policy, comparison.outcome)


def _described(outcome: Ending, text: bool) -> Json:
    """Reasons and messages count as text, since they may quote a server that echoes the query."""
    if isinstance(outcome, KenrouteError):
        error = {"type": type(outcome).__name__, "retryable": outcome.retryable}
        return {"error": error | ({"message": str(outcome)} if text else {})}
    entry: Json = {
        "action": outcome.action,
        "route": outcome.route,
        "signals": dict(outcome.signals),
        "steps": [without(vars(step), () if text else ("reason",)) for step in outcome.steps],
        "cost": dict(vars(outcome.cost)),
    }
    if isinstance(outcome, Result):
        entry |= {name: getattr(outcome, name) for name in ("verified", "finish_reason", "model")}
        entry |= {"usage": dict(vars(outcome.usage)), "answer_usage": dict(vars(outcome.answer_usage))}
    if text:
        entry["warnings"] = list(outcome.warnings)
        if isinstance(outcome, Result):
            entry["reply"] = outcome.answer  # under `answer`, it would be read back as a gold answer
            entry |= filled({"reply_calls": _calls(outcome), "caveat": outcome.caveat})
    return entry


def _calls(result: Result) -> list[Json]:
    return [{"name": call.name, "arguments": call.arguments} for call in result.tool_calls]


def _keep_answer(line: Json, policy: Policy, outcome: Ending) -> None:
    """Let `tune` reuse a paid answer, where asking again would add nothing.

    A logged answer has no signals. A route with `verify` needs them, and would lack them on just the rows that
    passed; a local route has them to give.
    """
    if not (isinstance(outcome, Result) and outcome.finish_reason in ("stop", "tool_calls")):
        return
    route = next((route for route in policy.routes if route.name == outcome.route), None)
    if route and not (route.verify or policy.gives(route.model, Capability.LOGITS)):
        cost = outcome.cost.parts.get(f"answer:{route.name}", 0.0)
        model = policy.models[route.model].model_name or outcome.model
        kept = {"answer": outcome.said, "cost": cost, "model": model, **filled({"tool_calls": _calls(outcome)})}
        kept |= filled(without(vars(outcome.answer_usage), ["reported_cost"]))
        line.setdefault("outcomes", {})[route.name] = kept


class DecisionLog:
    """Each line is one appending write to a newly opened file, so processes can share it and it can be rotated."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.trouble: str | None = None  # why the last line was lost
        try:
            make_folder(path.parent)
            os.close(self._open())
        except OSError as error:
            raise PolicyError(f"cannot write {path}: {error.strerror}. Set operations.log elsewhere") from error

    def write(self, entry: Json) -> None:
        """Never raises: the answer is paid for, and a full disk should not cost the caller that too."""
        line = json.dumps(entry, separators=(",", ":"), default=str).encode() + b"\n"
        with self._lock:
            try:
                with open(self._open(), "r+b", buffering=0) as file:
                    if file.seek(0, os.SEEK_END):
                        file.seek(-1, os.SEEK_END)
                        line = line if file.read(1) == b"\n" else b"\n" + line  # after a line that was cut off
                    if file.write(line) != len(line):
                        raise OSError(0, "the disk is full")
                self.trouble = None
            except OSError as error:
                trouble = f"the decision log is losing lines: {error.strerror}. Check operations.log"
                if trouble != self.trouble:
                    _log.warning("%s (%s)", trouble, self._path)
                self.trouble = trouble

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
