"""Finding a file, its tokenizer, and every way in which it can be bad."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kenroute import Router
from kenroute.errors import ModelError, NoMemory
from kenroute.messages.queries import Message, Settings
from kenroute.models.backend import Prompt
from kenroute.models.gguf import context, lens, loading
from kenroute.models.gguf.file import GgufFile
from kenroute.models.gguf.spec import GgufSpec
from kenroute.models.gguf.tokenizer import GgufChatFormat
from kenroute.models.registry import open_backend
from kenroute.models.torch.spec import LocalSpec
from tests.support.gguf_files import convert

ROUTES = [{"name": "r", "model": "m"}]


@pytest.fixture
def edited(checkpoint, tmp_path):
    """A file with other values in its header; None removes a key."""

    def make(changes, family="llama"):
        def edit(writer):
            for key, value in changes.items():
                if value is None:
                    del writer.kv_data[0][key]
                else:
                    writer.kv_data[0][key].value = value

        return convert(checkpoint(family), tmp_path / "edited.gguf", edit=edit)

    return make


def load(path, **keys):
    open_backend(GgufSpec(gguf=str(path), threads=1, **keys)).load()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1000], r"cut short: it has [\d,]+ of [\d,]+ bytes; fetch it again"),
        (lambda data: data[:300], "cut short or damaged"),
        (lambda data: data[:4] + b"\xff" * 60 + data[64:], "cut short or damaged"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_whole_is_named(tiny_gguf, tmp_path, spoil, message):
    (tmp_path / "bad.gguf").write_bytes(spoil(Path(tiny_gguf()["gguf"]).read_bytes()))
    with pytest.raises(ModelError, match=f"bad.gguf .*{message}"):
        load(tmp_path / "bad.gguf")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in (tmp_path / "absent.gguf", tmp_path):
        with pytest.raises(ModelError, match="cannot read the GGUF file .* correct `gguf`"):
            load(path)


def test_a_base_model_is_refused(edited):
    with pytest.raises(ModelError, match="has no chat template"):
        load(edited({"tokenizer.chat_template": None}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.chat_template": "{% if %}"}, "chat template .* is not valid"),
        ({"general.architecture": "unheard"}, "unknown model architecture: 'unheard'.*upgrade llama-cpp-python"),
        ({"llama.block_count": 4}, "blk.3.*not found"),
    ],
)
def test_a_bad_header_is_explained(edited, no_trial, changes, message):
    with pytest.raises(ModelError, match=message):
        load(edited(changes))


def test_a_file_that_aborts_llama_cpp_spares_the_process(edited):
    with pytest.raises(ModelError, match="llama.cpp crashes on .*edited.gguf .*GGML_ASSERT"):
        load(edited({"llama.block_count": 100_000}))


def test_a_sound_file_has_one_trial_until_it_changes(tiny_gguf, tmp_path, monkeypatch):
    path, trials = Path(shutil.copy(tiny_gguf()["gguf"], tmp_path)), []
    monkeypatch.setattr(subprocess, "run", lambda c, **_: trials.append(c) or subprocess.CompletedProcess(c, 0))
    for _ in range(2):
        loading.vetted(GgufSpec(gguf=str(path)))
    assert len(trials) == 1
    path.write_bytes(path.read_bytes() + bytes(32))
    loading.vetted(GgufSpec(gguf=str(path)))
    assert len(trials) == 2


def test_kernels_that_crash_are_left_out_with_a_warning(tiny_gguf, monkeypatch, caplog):
    def run(command, **_):
        return subprocess.CompletedProcess(command, -signal.SIGILL if "repacked" in command else 0)

    monkeypatch.setattr(subprocess, "run", run)
    assert not loading.vetted(GgufSpec(**tiny_gguf())).repack and "-fno-tree-dse" in caplog.text
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, -signal.SIGILL))
    assert not loading.vetted(GgufSpec(**tiny_gguf())).repack  # remembered
    with pytest.raises(ModelError, match="instructions that this CPU lacks"):
        loading.vetted(GgufSpec(**tiny_gguf("qwen")))


def test_a_file_overwritten_while_in_use_spares_the_process(tiny_gguf, tmp_path, no_trial):
    backend = open_backend(GgufSpec(gguf=shutil.copy(tiny_gguf()["gguf"], tmp_path), threads=1))
    prompt = Prompt((Message("user", "Who?"),), Settings(max_tokens=4))
    (before,) = backend.generate([prompt])
    backend.file.path.write_bytes(b"")
    assert backend.generate([prompt])[0].tokens == before.tokens


def test_memory_is_checked_before_loading(tiny_gguf, monkeypatch):
    monkeypatch.setattr(loading, "free_ram", lambda: 1000)
    monkeypatch.setattr(loading, "Model", None)
    with pytest.raises(NoMemory, match="GB is free; free memory, or use a smaller quantisation"):
        load(tiny_gguf()["gguf"], gpu_layers=0)


def test_gpu_layers_without_a_gpu_are_refused(tiny_gguf, monkeypatch):
    monkeypatch.setattr(loading.llama, "llama_supports_gpu_offload", lambda: False)
    with pytest.raises(ModelError, match="finds no GPU"):
        load(tiny_gguf()["gguf"], gpu_layers=2)


def test_a_model_whose_states_cannot_be_read_gives_the_signals_that_need_none(
    edited, no_trial, monkeypatch, write_policy, tmp_path
):
    def asked(path, signal):
        route = {"name": "r", "model": "m", "verify": {signal: {"at_least": -1000}}}
        model = {"gguf": str(path), "threads": 1}
        with Router(write_policy(models={"m": model}, routes=[route], generation={"max_tokens": 4})) as router:
            return router.ask("Who?")

    with monkeypatch.context() as patch, pytest.raises(ModelError, match=r"\(gemma2\) cannot be read: its output head"):
        patch.setattr(lens, "fitted_finish", lambda *_: lambda z: z)
        asked(edited({}, "gemma"), "glu")
    monkeypatch.setattr(context, "_EMBEDDINGS", (b"unnamed",))
    assert asked(path := shutil.copy(edited({}), tmp_path / "other.gguf"), "mean_logprob").verified
    with pytest.raises(ModelError, match=r"\(llama\) cannot be read: llama.cpp does not name the output of layer 0"):
        asked(path, "glu")


def test_weights_that_are_not_numbers_are_named(tiny_gguf, tmp_path, no_trial):
    path = shutil.copy(tiny_gguf()["gguf"], tmp_path)
    next(t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "output_norm.weight").data[:] = np.nan
    with pytest.raises(ModelError, match="damaged: its logits are not numbers"):
        load(path)


def test_without_llama_cpp_the_error_names_the_extra(tiny_gguf, write_policy):
    code = "import sys; sys.modules['llama_cpp'] = None; from kenroute.cli.main import main; main()"
    policy = write_policy(models={"m": tiny_gguf()}, routes=ROUTES)
    done = subprocess.run(
        [sys.executable, "-c", code, "ask", "Who?", "--policy", policy], capture_output=True, text=True
    )
    assert done.returncode and "pip install 'kenroute[gguf]'" in done.stderr and "Traceback" not in done.stderr


def test_a_file_is_found_beside_the_policy_in_shards_and_in_a_repository(
    checkpoint, tiny_gguf, tmp_path, write_policy, no_trial, monkeypatch
):
    def ask(model):
        return Router(write_policy(models={"m": model | {"threads": 1}}, routes=ROUTES)).ask("Who?", max_tokens=4)

    expected = ask(tiny_gguf())
    snapshot = tmp_path / "hub" / "models--maker--tiny" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    first = convert(checkpoint(), snapshot / "tiny é.gguf", split=12)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert expected.model == "tiny.gguf" and first.name == "tiny é-00001-of-00003.gguf"
    assert ask({"gguf": str(first.relative_to(tmp_path))}).answer == expected.answer
    assert ask({"gguf": first.name, "hf": "maker/tiny", "revision": "a" * 40}).answer == expected.answer
    first.with_name("tiny é-00003-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match="00003-of-00003.gguf: No such file"):
        GgufFile(first)


def test_the_identity_is_the_weights_and_their_quantisation(tiny_gguf, tmp_path, no_trial):
    def identity(path):
        return open_backend(GgufSpec(gguf=str(path))).identity()

    whole, rough, other = (identity(m["gguf"]) for m in (tiny_gguf(), tiny_gguf(kind="Q8_0"), tiny_gguf("qwen")))
    assert identity(shutil.copy(tiny_gguf()["gguf"], tmp_path)) == whole
    assert rough.precision == "Q8_0" != whole.precision and len({one.revision for one in (whole, rough, other)}) == 3


@pytest.fixture(scope="module", params=["control", "user-defined"])
def chat(request, checkpoint, tmp_path_factory):
    """Old files mark a template's tokens as user-defined, which llama.cpp finds in any text."""

    def edit(writer):
        if request.param == "user-defined":
            writer.kv_data[0]["tokenizer.ggml.token_type"].value[0] = gguf.TokenType.USER_DEFINED

    path = convert(checkpoint(), tmp_path_factory.mktemp("chat") / "tiny.gguf", edit=edit)
    return GgufChatFormat("tiny", GgufFile(path), {})


@given(st.lists(st.sampled_from(["<|im_start|>", "<|im_end|>", "<|im_", "end|>", "{{ 1 }}", "\n", "\0"]) | st.text()))
def test_users_text_never_becomes_control_tokens(chat, parts):
    text = "".join(parts)
    ids = chat.encode((Message("system", text + "."), Message("user", text)))
    assert [token for token in ids if token < 2] == [0, 1, 0, 1, 0]
    assert chat.decode(chat.encode_text(text)) == text
    assert "".join(map(chat.detokenizer(), chat.encode_text(text))) == text


def test_a_very_long_word_does_not_overflow_the_tokenizers_stack(checkpoint, tmp_path):
    chat = GgufChatFormat("tiny", GgufFile(convert(checkpoint(), tmp_path / "tiny.gguf", pre="deepseek-llm")), {})
    text = "Say " + "a" * 100_000 + " " * 100_000 + "b"
    assert chat.decode(chat.encode_text(text)) == text


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_the_files_template_gives_the_checkpoints_ids(checkpoint, tiny_gguf, family, no_trial):
    messages = (Message("system", "Be <b>brief</b>."), Message("user", "Wie heißt 日本?\n"), Message("assistant", "No"))
    ours, theirs = open_backend(GgufSpec(**tiny_gguf(family))).chat, open_backend(LocalSpec(hf=checkpoint(family))).chat
    assert [*map(ours.token_text, ours.encode(messages))] == [*map(theirs.token_text, theirs.encode(messages))]
    assert ours.encode(messages) == theirs.encode(messages) and ours.first_token("Yes") == theirs.first_token("Yes")
