import pytest

from benchmarks.support.upstream import Fail, Upstream
from kenroute import Router
from kenroute.models.providers import PROVIDERS, family_of, logged_entry
from kenroute.policies.loading import load_policy
from tests.support.commands import kenroute


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def test_known_models_get_their_url_key_and_price(tmp_path):
    done = kenroute("init", "--model", "gpt-4o-mini", "--model", "claude-sonnet-4-5", "--out", tmp_path / "p.yaml")
    assert done.code == 0 and "set OPENAI_API_KEY and ANTHROPIC_API_KEY" in done.err
    policy = load_policy(tmp_path / "p.yaml")
    cheap, strong = (policy.models[route.model] for route in policy.routes)
    assert (policy.version, cheap.url, cheap.rates.input_per_million) == (2, "https://api.openai.com/v1", 0.15)
    assert (strong.api_key_env, strong.rates.output_per_million) == ("ANTHROPIC_API_KEY", 15)
    assert cheap.price is strong.price is None


def test_the_policy_answers_and_falls_back(tmp_path):
    with Upstream("cheap", Fail(404)) as cheap, Upstream("strong") as strong:
        models = ("--model", f"gpt-4o-mini@{cheap.url}", "--model", f"gpt-4o@{strong.url}")
        assert kenroute("init", *models, "--out", tmp_path / "p.yaml").code == 0
        router = Router(tmp_path / "p.yaml")
        results = [router.ask(question) for question in "ab"]
        router.close()
    assert [result.answer for result in results] == ["cheap", "strong"] and results[0].cost.total > 0
    assert "authorization" not in cheap.requests[0].headers


@pytest.mark.parametrize(
    "logged, shown, provider, name",
    [
        ("gpt-4o", "openai", "openai", "gpt-4o"),
        ("gemini/gemini-2.5-flash", "google", "google", "gemini-2.5-flash"),
        ("openrouter/openai/gpt-4o", "openrouter", "openrouter", "openai/gpt-4o"),
        ("openai/gpt-4o", "openrouter", "openrouter", "openai/gpt-4o"),
        ("openai/our-own-model", "openai", None, "openai/our-own-model"),
        ("ollama/llama3.1:8b", "ollama", None, "ollama/llama3.1:8b"),
        ("gpt-4o", "other", None, "gpt-4o"),
        *((name, None, None, name) for name in ("gpt-4o", "openai:chat:gpt-4o", "groq/x", "mistral:7b", "hf/a/b")),
        *((name, None, None, name) for name in ("azure/gpt-4o", "a.gguf", "x@https://api.openai.com/v1")),
    ],
)
def test_a_logged_model_gets_only_the_server_that_the_log_shows(logged, shown, provider, name):
    entry = logged_entry(logged, shown)
    entry.pop("price", None)
    url, key = PROVIDERS.get(provider, (None, None))
    assert entry == ({"name": name, "url": url, "api_key_env": key} if provider else {"name": name})


def test_spellings_of_one_model():
    assert {*map(family_of, ["gpt-4o", "openai/gpt-4o", "gpt-4o-2024-08-06", "gpt-4o@http://localhost/v1"])} == {
        "gpt-4o"
    }


@pytest.mark.parametrize(
    "arguments, why",
    [
        (["--model", "mine"], "NAME@URL"),
        (["cascade", "--model", "gpt-4o"], "not both"),
        (["--model", "gpt-4o"] * 2, "twice"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, why):
    done = kenroute("init", *arguments, "--out", tmp_path / "p.yaml")
    assert done.code == 2 and why in done.err and not (tmp_path / "p.yaml").exists()
