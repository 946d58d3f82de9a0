"""The decision log: one JSON line a request, in a form that `kenroute record` reads."""

import json
import logging
import os
import threading
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from kenroute.capabilities import Capability
from kenroute.errors import KenrouteError, PolicyError
from kenroute.messages.queries import Query
from kenroute.policies.schema import Policy
from kenroute.records import Decision, Json, Result, without
from kenroute.storage import make_folder

FORMAT_VERSION = 1
Ending = Decision | KenrouteError  # of a request
_log = logging.getLogger(__name__)


class DecisionLog:
    """Each line is one appending write to a newly opened file, so processes can share it and it can be rotated."""

    def __init__(self, path: Path, policy: Policy) -> None:
        self._path, self._policy, self._text = path, policy, policy.operations.log_text
        self._lock = threading.Lock()
        self.trouble: str | None = None  # why the last line was lost
        try:
            make_folder(path.parent)
            os.close(self._open())
        except OSError as error:
            raise PolicyError(f"cannot write {path}: {error.strerror}. Set operations.log elsewhere") from error

    def entry(self, request_id: str, query: Query, outcome: Ending, decide_only: bool) -> Json:
        entry = {
            "kenroute_log": FORMAT_VERSION,
            "id": request_id,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "kind": "decide" if decide_only else "ask",
            "policy_hash": self._policy.hash,
            **self.described(outcome),
        }
        if self._text:
            entry["messages"] = [message.to_openai() for message in query.messages]
            entry |= without(query.settings.given(), ("extra_body", "responses_body"))  # those may hold a key
            if query.documents is not None:
                entry["documents"] = [asdict(passage) for passage in query.documents]
            self.keep_answer(entry, query, outcome)
        return entry

    def described(self, outcome: Ending) -> Json:
        """Reasons and messages count as text, since they may quote a server that echoes the query."""
        if isinstance(outcome, KenrouteError):
            error = {"type": type(outcome).__name__, "retryable": outcome.retryable}
            return {"error": error | ({"message": str(outcome)} if self._text else {})}
        entry: Json = {
            "action": outcome.action,
            "route": outcome.route,
            "signals": dict(outcome.signals),
            "steps": [{k: v for k, v in asdict(s).items() if self._text or k != "reason"} for s in outcome.steps],
            "cost": asdict(outcome.cost),
        }
        if isinstance(outcome, Result):
            entry |= {name: getattr(outcome, name) for name in ("verified", "finish_reason", "model")}
            entry["usage"] = asdict(outcome.usage)
        if self._text:
            entry["warnings"] = list(outcome.warnings)
            if isinstance(outcome, Result):
                entry["reply"] = outcome.answer  # under `answer`, it would be read back as a gold answer
        return entry

    def keep_answer(self, entry: Json, query: Query, outcome: Ending) -> None:
        """Let `record` reuse a paid answer, where asking again would add nothing.

        A logged answer has no signals. A route with `verify` needs them, and would lack them on just the rows that
        passed; a local route has them to give.
        """
        if not (self._text and isinstance(outcome, Result) and outcome.finish_reason == "stop"):
            return
        route = next((route for route in self._policy.routes if route.name == outcome.route), None)
        shaped = query.settings.has_form or query.settings.stop
        if route and not (route.verify or self._policy.gives(route.model, Capability.LOGITS) or shaped):
            cost = outcome.cost.parts.get(f"answer:{route.name}", 0.0)
            model = self._policy.models[route.model].model_name or outcome.model
            entry.setdefault("outcomes", {})[route.name] = {"answer": outcome.said, "cost": cost, "model": model}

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
