"""The options by which a policy words a probe."""

from typing import Annotated

from pydantic import AfterValidator

from kenroute.options import Options


def _has_query(template: str) -> str:
    if template.count("{query}") != 1:
        raise ValueError("must contain {query} exactly once")
    return template


QueryTemplate = Annotated[str, AfterValidator(_has_query)]


class Example(Options):
    query: str
    answer: str


class ProbePrompt(Options):
    system: str = ""
    user: QueryTemplate = "{query}"
