"""A released import path."""

from kenroute.grading.judge import judge_messages, parse_verdict
from kenroute.grading.words import GRADERS, agrees, contains, ungradable

__all__ = ["GRADERS", "agrees", "contains", "judge_messages", "parse_verdict", "ungradable"]
