import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kenroute.errors import PolicyError
from kenroute.policies.documents_first import documents_first
from kenroute.policies.loading import load_policy, parse_policy, presets, save_policy
from kenroute.policies.yaml_text import parse_yaml

POLICY = """\
version: 1
models:
  small: {hf: org/small}
  large: {url: "http://127.0.0.1:1/v1", name: big, parameters: 70B}
retrievers:
  docs: {index: ./my.index, top_k: 3}
signals:
  internal_confidence: {locality: 1.0}
routes:
  - name: direct
    model: small
    when: {internal_confidence: {at_least: 0.55}}
    verify: {glu: {at_least: -0.09}}
  - name: grounded
    model: small
    retriever: docs
    when: {retrieval_score: {at_least: 0.5}}
  - name: strong
    model: large
    verify: {mean_logprob: {at_least: -0.7}}
"""


@pytest.fixture
def load(tmp_path):
    def loaded(text, **options):
        (tmp_path / "p.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_policy(tmp_path / "p.yaml", **options)

    return loaded


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("routes:", "rotues:", 9, "did you mean 'routes'"),
        ("hf:", "hff:", 3, "did you mean 'hf'"),
        ("name: big", "name: big, retriez: 1", 4, "did you mean 'retries'"),
        ("top_k", "topk", 6, "did you mean 'top_k'"),
        ("locality", "localty", 8, "did you mean 'locality'"),
        ("  internal_confidence: {l", "  internal_confidnce: {l", 8, "did you mean 'internal_confidence'"),
        ("model: large", "model: lrage", 19, "did you mean 'large'"),
        ("retriever: docs", "retriever: doc", 16, "did you mean 'docs'"),
        ("verify: {glu", "verfy: {glu", 13, "did you mean 'verify'"),
        ("{glu:", "{gul:", 13, "did you mean 'glu'"),
        ("at_least: 0.55", "atleast: 0.55", 12, "did you mean 'at_least'"),
        ("{glu: {at_least: -0.09}}", "{any: [{glu: {belw: -0.09}}]}", 13, "did you mean 'below'"),
        ("at_least: 0.55", "at_most: 0.55", 12, "did you mean 'below'"),
        ("at_least: 0.55", "above: 0.55", 12, "did you mean 'at_least'"),
        ("{at_least: 0.55}", "0.55", 12, "{at_least: 0.5}"),
        ("{internal_confidence: {at_least: 0.55}}", ">= 0.5", 12, "not valid YAML"),
        ("    model: large", "    model: large\n    model: small", 20, "duplicate key 'model' (first on line 19)"),
        ("name: strong", "name: direct", 18, "two routes are named 'direct'"),
        ("0.55", ".nan", 12, "finite number"),
        ("0.55", "nan", 12, "finite number"),
        ("0.55", "true", 12, "finite number"),
        ("0.55", "55", 12, "did you mean 0.55"),
        ("-0.09", "0.09", 13, "between -inf and 0"),
        ("at_least: 0.55", "at_least: 0.6, below: 0.4", 12, "no value is"),
        ("when: {internal_confidence", "when: {glu", 12, "belongs under `verify`"),
        ("when: {internal_confidence", "when: {confidence", 12, "set gate.profile"),
        ("{mean_logprob", "{glu", 20, "Use mean_logprob"),
        (", parameters: 70B", "", 4, "give `parameters`"),
        ("version: 1", "version: 3", 1, "upgrade kenroute"),
        ("{locality: 1.0}", "{prompt: {user: no placeholder}}", 8, "{query} exactly once"),
        ("{locality: 1.0}", "{prompt: {user: {query}}}", 8, "put quotes around"),
        ("org/small", "!!python/name:os.getcwd ''", 3, "not allowed"),
    ],
)
def test_a_mistake_is_located_and_a_fix_named(load, old, new, line, words):
    with pytest.raises(PolicyError) as caught:
        load(POLICY.replace(old, new, 1))
    assert f"p.yaml:{line}:" in str(caught.value) and words in str(caught.value)


@pytest.mark.parametrize(("written", "meant"), [("1e-3", 0.001), ('"0.5"', 0.5), (".5", 0.5), ("1", 1.0)])
def test_numbers_are_read_as_meant(load, written, meant):
    assert load(POLICY.replace("0.55", written)).routes[0].when.bounds["internal_confidence"].at_least == meant


def test_words_that_yaml_would_convert_stay_words(load):
    options = "{words: [Yes, No], examples: [{query: 2026-13-45, answer: No}, {query: 010, answer: 1.10}]}"
    policy = load(POLICY.replace("{locality: 1.0}", options) + "abstain: {message: No}\n")
    read = policy.options("internal_confidence")
    assert read.words == ("Yes", "No") and policy.abstain.message == "No"
    assert [(e.query, e.answer) for e in read.examples] == [("2026-13-45", "No"), ("010", "1.10")]


def test_values_passed_on_to_other_programs_keep_their_types(load):
    policy = load(POLICY.replace("name: big", 'name: big, extra_body: {a: 1e-3, b: false, c: "7", d: 7, e: No}'))
    assert policy.models["large"].extra_body == {"a": 0.001, "b": False, "c": "7", "d": 7, "e": "No"}


@pytest.mark.parametrize(
    "saved", [codecs.BOM_UTF8 + POLICY.encode(), POLICY.replace("\n", "\r\n").encode(), POLICY.encode("utf-16")]
)
def test_bom_crlf_and_utf16_change_nothing(load, saved):
    assert load(saved).to_dict() == load(POLICY).to_dict()


def test_anchors_and_merge_keys(load):
    policy = load(
        "models: {m: {hf: a/b}}\nroutes:\n"
        "  - &first {name: one, model: m, verify: &check {glu: {at_least: -0.1}}}\n"
        "  - {<<: *first, name: two}\n"
        "  - {name: three, model: m, verify: *check}\n"
    )
    assert [(r.name, r.verify.names()) for r in policy.routes] == [(n, ("glu",)) for n in ("one", "two", "three")]


BOMB = "a0: &a0 [x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOMB, "aliases expand"),
        ("a: &a [*a]", "aliases expand"),
        ("a: " + "[" * 600 + "]" * 600, "nested past"),
        ("#" * 300_000, "larger than a policy"),
        ("", "a policy is a mapping"),
        (b"\x89PNG\xff\x00", "not YAML text"),
    ],
    ids=["bomb", "cycle", "brackets", "huge", "empty", "binary"],
)
def test_hostile_files_are_refused(load, text, words):
    with pytest.raises(PolicyError, match=words):
        load(text)


@given(st.text("ab:{}[],&*-#!|>'\"\n <1", max_size=40))
def test_any_text_gives_values_or_a_policy_error(text):
    with pytest.raises(PolicyError):
        parse_policy(parse_yaml(text.encode(), "p")[0], Path("."))


def test_a_key_written_in_the_file_is_refused_and_not_echoed(load):
    with pytest.raises(PolicyError, match="api_key_env") as caught:
        load(POLICY.replace("name: big", "name: big, api_key: sk-secret"))
    assert "sk-secret" not in str(caught.value)


def test_paths_are_relative_to_the_file_and_survive_saving(load, tmp_path):
    policy = load(POLICY)
    assert policy.retrievers["docs"].index == tmp_path / "my.index"
    save_policy(policy, tmp_path / "out" / "saved.yaml")
    assert "../my.index" in (tmp_path / "out" / "saved.yaml").read_text()
    again = load_policy(tmp_path / "out" / "saved.yaml")
    assert again.to_dict() == policy.to_dict() and again.hash == policy.hash != load(POLICY.replace("55", "56")).hash


def test_actions_follow_from_the_routes_shape(load):
    policy = load(POLICY)
    assert [policy.action(route) for route in policy.routes] == ["answer", "retrieve", "escalate"]


def test_glu_is_refused_once_the_caller_replaces_its_model(load):
    with pytest.raises(PolicyError, match="'small' cannot give that"):
        load(POLICY, supplied=["small"])


def test_documents_come_before_memory(load):
    assert [r.name for r in documents_first(load(POLICY)).routes] == ["grounded", "direct", "strong"]
    bare = load("models: {s: {hf: a/s}, l: {hf: a/l}}\nroutes: [{name: a, model: s}, {name: b, model: l}]")
    with_docs = documents_first(bare)
    assert [(r.name, with_docs.action(r)) for r in with_docs.routes] == [
        ("a+docs", "retrieve"),
        ("b+docs", "retrieve"),
        ("a", "answer"),
        ("b", "escalate"),
    ]
    assert documents_first(with_docs) is with_docs


@pytest.mark.parametrize("name", presets())
def test_ready_policies_load_and_pin_their_models(name):
    policy = load_policy(name)
    unpinned = [key for key, spec in policy.models.items() if not spec.billed and len(spec.revision or "") != 40]
    # The reader chooses the papers' models, and the GGUF thresholds were measured on a local conversion.
    assert unpinned == (list(policy.models) if name in ("papers-gpu", "gguf") else [])


def test_a_version_1_policy_opens_whole():
    policy = load_policy(Path(__file__).parents[1] / "formats" / "policy-v1.yaml")
    assert [route.name for route in policy.routes] == ["direct", "grounded", "strong"]
    assert policy.routes[0].when.any[1].bounds["first_token_entropy"].below == 2
    assert policy.generation_of(policy.routes[2]).max_tokens == 512 and policy.limits.period == "month"
    assert policy.generation_of(policy.routes[2]).system == "Be brief."


@pytest.mark.parametrize(("keys", "unit"), [({}, "usd"), ({"parameters": "70B"}, "tflop")])
def test_a_policy_with_no_version_puts_no_limit_on_a_hosted_answer(write_policy, keys, unit):
    models = {"large": {"url": "http://127.0.0.1:9/v1", "name": "large", **keys}}
    policy = load_policy(write_policy(models=models, routes=[{"name": "strong", "model": "large"}]))
    generation = policy.generation_of(policy.routes[0])
    assert (generation.max_tokens, generation.temperature, policy.cost_unit) == (None, None, unit)


def test_a_route_that_takes_no_tools_takes_none_with_documents_either(write_policy):
    models = {"small": {"hf": "a/b"}, "large": {"url": "http://127.0.0.1:1/v1", "name": "large", "parameters": "70B"}}
    path = write_policy(version=1, models=models, routes=[{"name": name, "model": name} for name in models])
    copies = documents_first(load_policy(path)).routes[:2]
    assert [route.when.names() for route in copies] == [("structured", "coverage"), ("coverage",)]
