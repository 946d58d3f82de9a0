"""The options by which a policy words a prompt."""

from typing import Annotated

from pydantic import AfterValidator

from kenroute.options import Options


def holding(placeholder: str) -> AfterValidator:
    def check(template: str) -> str:
        if template.count(placeholder) != 1:
            raise ValueError(f"must contain {placeholder} exactly once")
        return template

    return AfterValidator(check)


QueryTemplate = Annotated[str, holding("{query}")]
AnswerTemplate = Annotated[str, holding("{answer}")]
QueryAndAnswerTemplate = Annotated[QueryTemplate, holding("{answer}")]


class Example(Options):
    query: str
    answer: str


class ProbePrompt(Options):
    system: str = ""
    user: QueryTemplate = "{query}"
