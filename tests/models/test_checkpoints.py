"""What today's chat templates and checkpoints do, and answers and prompts that are long."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from kenroute import Router
from kenroute.calls import Call
from kenroute.errors import NoMemory
from kenroute.messages.queries import Message
from kenroute.models.backend import Capture
from kenroute.models.engine import decoding, engine
from kenroute.models.engine.reading import Text
from kenroute.models.torch import backend as local
from kenroute.models.torch import weights
from tests.models.test_engine import backend, forward_calls, prompt, stock
from tests.support.tiny import CHATML, tiny_model

HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final<|message|>' if m.role == 'assistant' else '<|message|>' }}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def with_header(thought, answer, opening):
    """A template that puts `answer` before what the assistant says, and `thought` around its thinking."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.role == 'assistant' %}"
        "{% if m.reasoning_content %}" + thought + "{% endif %}" + answer + "{% endif %}{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant" + opening + "{% endif %}"
    )


ADDRESSED = with_header("", " to=user:", "")
OWN_MARKS = with_header("[MUSE]{{ m.reasoning_content }}[/MUSE]", "[SAY]", "[MUSE]")
CLOSED = with_header("[MUSE]{{ m.reasoning_content }}[/MUSE]", "", "[MUSE][/MUSE]")
THINKS = CHATML + "{% if add_generation_prompt %}<think>\n{% endif %}"


def with_template(tiny, tmp_path, template, **spec):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    return backend(str(folder), **spec)


def shown(tier):
    return tier.chat.tokenizer.decode(tier.chat.fit((Message("user", "Who?"),)))


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (HARMONY, "assistant<|channel|>final<|message|>"),
        (THINKS, "</think>\n\n"),
        (ADDRESSED, "assistant to=user:"),
        (OWN_MARKS, "assistant[MUSE][/MUSE][SAY]"),
        (CLOSED, "assistant[MUSE][/MUSE]"),
    ],
)
def test_the_prompt_ends_where_an_answer_can_start(tiny, tmp_path, template, ending):
    assert shown(with_template(tiny, tmp_path, template)).endswith(ending)


def test_thinking_that_was_asked_for_is_not_the_answer(tiny, tmp_path):
    tier = with_template(tiny, tmp_path, THINKS, template_options={"enable_thinking": True})
    (answer,) = tier.generate([prompt("Who?")])
    assert answer.text == "" and answer.thinking and answer.finish_reason == "length"


def test_a_template_never_prints_today(tiny, tmp_path):
    template = "Today: {{ strftime_now('%Y-%m-%d') }}\n" + CHATML
    assert shown(with_template(tiny, tmp_path, template)).startswith("Today: 2024-07-26\n")


def test_a_text_model_that_comes_with_a_vision_tower_loads_and_is_counted_alone(tiny, tmp_path):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = AutoConfig.from_pretrained(folder).to_dict()
    config = AutoConfig.for_model(
        "mistral3", text_config=text, vision_config={"model_type": "pixtral", "head_dim": 8, **vision}
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tier = backend(str(folder))
    assert tier.generate([prompt("Who?")])[0].tokens
    assert 0.7 < tier.count_parameters() / backend(tiny("mistral")).count_parameters() <= 1


def test_only_the_experts_that_a_token_uses_are_counted(tiny):
    def counted(used):
        return backend(tiny("experts", num_local_experts=4, num_experts_per_tok=used)).count_parameters()

    assert counted(4) - counted(1) == 3 * 3 * (3 * 32 * 64)  # layers x idle experts x an expert's three matrices


def test_the_cache_is_sized_by_the_width_of_a_head(tiny):
    assert backend(tiny("qwen", head_dim=16)).engine.runner.cache_bytes == 2 * 3 * 2 * 16 * 4


def test_a_prompt_past_longropes_short_range_equals_one_pass(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    folder = str(tiny_model(tmp_path, "longrope", original_max_position_embeddings=600, rope_parameters=rope))
    one, ids = backend(folder).engine, tuple(5 + n % 200 for n in range(700))
    text = Text(ids, wants_logits=True)
    one.run([one.reading([text], Call(), list)])
    with torch.no_grad():
        np.testing.assert_allclose(text.logits, stock(folder)(torch.tensor([ids])).logits[0, -1], atol=1e-3)


def test_a_gpu_that_only_emulates_bfloat16_gets_float16(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(weights, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert weights.dtype_of(backend(tiny()).spec) == "float16"


def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over(monkeypatch, caplog):
    def too_old(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", too_old)
    assert not weights._has_gpu.__wrapped__() and "no kernel image" in caplog.text


def test_a_model_of_known_size_that_cannot_fit_is_not_downloaded(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(local, "fetch", lambda name, revision, weights: asked.append(weights) or Path(name))
    with pytest.raises(NoMemory, match=r"needs 4400\.0 GB"):
        backend(tiny("gpt2"), parameters="1T").load()
    assert asked == [False]


def test_a_long_answer_keeps_evenly_spread_states_and_equals_generate(tiny, monkeypatch):
    tier, capture = backend(tiny()), Capture(states=True, readers={dict: lambda trace: trace.states})
    asked = [prompt("#" * length, 42, capture=capture) for length in (300, 400)]  # long enough to attend in place
    whole = tier.generate(asked)
    for one, answer in zip(asked, whole, strict=True):
        ids = torch.tensor([tier.ids(one)])
        expected = stock(tiny()).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=42)
        assert list(answer.tokens) == expected[0, ids.shape[1] :].tolist()
    for module in (decoding, engine):
        monkeypatch.setattr(module, "MAX_STATES", 16)
    (thin,) = tier.generate(asked[:1])
    (reread,) = tier.engine.run([tier.engine.force(tier.ids(asked[0]), None, thin.tokens, capture, Call())])
    for found in (thin, reread):
        np.testing.assert_allclose(found.evidence[dict], whole[0].evidence[dict][[*range(0, 42, 4), 41]], atol=5e-3)


def test_a_short_request_ends_while_a_long_prompt_is_still_being_read(tiny, monkeypatch):
    tier = backend(tiny(context=20_000))
    tier.generate([prompt("Who?")])
    calls, seen = forward_calls(tier, monkeypatch), []
    tier.generate([prompt("#" * 3000, 1), prompt("Who?", 12, on_text=lambda _: seen.append(len(calls)))])
    assert max(start for call in calls[: seen[-1]] for start, _ in call) < 2800


def test_a_router_loads_and_serves_without_the_model_that_cannot_fit(tiny, write_policy, caplog):
    models = {"large": {"hf": tiny("qwen"), "parameters": "1T"}, "small": {"hf": tiny()}}
    with Router(write_policy(models=models, routes=[{"name": name, "model": name} for name in models])) as router:
        router.load()
        result = router.ask("Who?", max_tokens=2)
    assert result.route == "small" and "GB is free" in result.warnings[0] and "GB is free" in caplog.text
