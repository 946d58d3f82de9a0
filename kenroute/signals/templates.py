"""Prompt templates that show a model an answer."""

from typing import Annotated

from pydantic import AfterValidator

from kenroute.signals.prompting import QueryTemplate


def _has_answer(template: str) -> str:
    if template.count("{answer}") != 1:
        raise ValueError("must contain {answer} exactly once")
    return template


AnswerTemplate = Annotated[str, AfterValidator(_has_answer)]
QueryAndAnswerTemplate = Annotated[QueryTemplate, AfterValidator(_has_answer)]
