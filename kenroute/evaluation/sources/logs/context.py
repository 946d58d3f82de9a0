"""A logged call's conversation, time and tags. Tools differ in where they put these, and little in their names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kenroute.evaluation.sources.logs.entries import LoggedCall, Score, at, first, nested
from kenroute.evaluation.sources.reading.fields import CONVERSATION_KEYS, moment
from kenroute.records import Json, without

_IDS = (*CONVERSATION_KEYS, "litellm_session_id", "sessionId", "conversation.id", "session.id")
_TIMES = ("startTime", "start_time", "startTimeUnixNano", "timestamp", "created_at", "time")
_AUTOMATIC = re.compile(r"User-Agent:|Credential:|\w+:step:|langsmith:")  # tags that a gateway or a tracer adds


def with_context(entries: Iterator[LoggedCall | Score], record: Json) -> Iterator[LoggedCall | Score]:
    for entry in entries:
        yield entry if isinstance(entry, Score) else _placed(entry, record)


def _placed(call: LoggedCall, record: Json) -> LoggedCall:
    request = nested(record.get("proxy_server_request"))
    request = at(request, "body") or request
    own = without(record, ["session_id"]) if "run_type" in record else record  # to LangSmith, that is the project
    places = [own, record.get("metadata"), at(record, "extra", "metadata"), request, at(request, "metadata")]
    places += [at(record, "metadata", "requester_metadata"), record.get("attributes")]
    places = [place for place in map(nested, places) if isinstance(place, dict)]

    def found(*names: str) -> Any:
        return next((value for place in places if (value := nested(first(place, *names))) not in (None, [])), None)

    name, tags = found(*_IDS), found("request_tags", "tags")
    named = sorted({tag for tag in tags if isinstance(tag, str)}) if isinstance(tags, list) else []
    return replace(
        call,
        conversation=call.conversation or (str(name) if isinstance(name, str | int) else ""),
        time=moment(found(*_TIMES) or at(record, "response", "created")) if call.time is None else call.time,
        set=call.set or ", ".join(tag for tag in named if not _AUTOMATIC.match(tag)),
    )
