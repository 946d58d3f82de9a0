"""LangChain's own suites for chat models.

The policy is a cascade of two URLs. The first takes no tools and always drafts an answer that fails verification, so
every test passes through a skip or a rejection. The second is a script that fills in whichever tool it is offered.
"""

import json
import re

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from benchmarks.support.upstream import Say, Upstream
from kenroute import ChatRouter
from tests.support.tiers import write_policy


def able(request):
    body = request.body
    if body.get("response_format"):
        return json.dumps({"setup": "Why?", "punchline": "Because."})
    if not body.get("tools") or body["messages"][-1]["role"] == "tool":
        return "Hello there, and welcome."
    functions = [tool["function"] for tool in body["tools"]]
    if isinstance(body.get("tool_choice"), dict):
        functions = [f for f in functions if f["name"] == body["tool_choice"]["function"]["name"]]
    quoted = re.search(r"'(.+?)'", request.question)
    fields = functions[0]["parameters"].get("properties", {})
    arguments = {name: 3 if f.get("type") == "integer" else quoted[1] if quoted else "x" for name, f in fields.items()}
    return Say(None, tool_calls=[(functions[0]["name"], arguments)])


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    with Upstream(Say("a poor draft", logprob=-3)) as small, Upstream(able) as large:
        tiers = {"small": {"url": small.url, "tools": False}, "large": large.url}
        yield write_policy(tmp_path_factory.mktemp("chat"), tiers, verified=["small"])


class Cascade:
    chat_model_class = ChatRouter
    supports_json_mode = True
    supports_model_override = False  # the policy chooses the model

    @pytest.fixture(autouse=True)
    def _parameters(self, policy):
        self._policy = policy

    @property
    def chat_model_params(self):
        return {"policy": self._policy}


@pytest.mark.filterwarnings("ignore:ChatRouter does not use api_key")
class TestUnit(Cascade, ChatModelUnitTests):
    pass


class TestIntegration(Cascade, ChatModelIntegrationTests):
    pass
