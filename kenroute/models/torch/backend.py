"""A Hugging Face model on torch as a back end."""

import logging
from pathlib import Path
from typing import Any

import torch

from kenroute.messages.queries import Message
from kenroute.models.backend import Identity
from kenroute.models.chat.chat_format import Ids
from kenroute.models.engine.backend import EngineBackend
from kenroute.models.engine.engine import Engine
from kenroute.models.engine.reading import Text, read
from kenroute.models.loading.hub import commit_of, fetch
from kenroute.models.torch.half import store_halves
from kenroute.models.torch.int8 import best_kernel
from kenroute.models.torch.lens import TorchLens, is_close
from kenroute.models.torch.packed import PackedRunner
from kenroute.models.torch.plain import PlainRunner
from kenroute.models.torch.spec import LocalSpec
from kenroute.models.torch.tokenizer import HfChatFormat
from kenroute.models.torch.weights import (
    check_memory,
    device_of,
    dtype_of,
    free_memory,
    is_cpu_int8,
    load_weights,
)

log = logging.getLogger("kenroute")


class LocalBackend(EngineBackend):
    def __init__(self, spec: LocalSpec, *, pack_weights: bool = True) -> None:
        super().__init__(spec.hf, spec)
        self.spec, self._pack_weights = spec, pack_weights

    def identity(self) -> Identity:
        revision = commit_of(self._folder(weights=False)) or ""
        return Identity(self.name, revision, self.spec.quantize or dtype_of(self.spec), self.chat.template_hash)

    def _folder(self, *, weights: bool) -> Path:
        return fetch(self.name, self.spec.revision, weights=weights)

    def _new_chat(self) -> HfChatFormat:
        return HfChatFormat(self.name, self._folder(weights=False), self.spec.template_options)

    def _new_engine(self) -> Engine:
        spec, chat = self.spec, self.chat
        if spec.parameters:
            check_memory(spec, spec.parameters)  # before a download that would be of no use
        model, parameters = load_weights(spec, self._folder(weights=True))
        check_ids = chat.encode((Message("user", "Is this the way?"),))[-8:]
        runner = _choose_runner(spec, model, check_ids)
        if runner.can_branch and self._pack_weights:
            store_halves(model)
        if runner.can_branch and is_cpu_int8(spec):
            runner.free_rows = best_kernel().free_rows
        runner.memory = free_memory(runner.lane) // 4
        configured = model.generation_config.eos_token_id
        ends = {chat.eos, *(configured if isinstance(configured, list) else [configured])}
        return Engine(self.name, chat, runner, frozenset(ends - {None}), parameters)


@torch.inference_mode()
def _choose_runner(spec: LocalSpec, model: Any, check_ids: Ids) -> PlainRunner:
    """The packed runner, if a trunk and a branch in one call give what separate plain passes give."""
    branch = check_ids[:2] + check_ids[::-1]
    lens = TorchLens(spec.hf, model, branch)
    if spec.engine == "tuned":
        reason = "its branches differ from separate passes"
        try:
            packed = PackedRunner(model, lens, device_of(spec))
            trunk = Text(check_ids)
            text = Text(branch, trunk, wants_logits=True)
            for chunks in read(packed, [trunk, text]):
                packed.run(chunks)
            if is_close(torch.from_numpy(text.logits), lens.checked_logits, is_quantised=bool(spec.quantize)):
                return packed
        except Exception as error:  # whatever an unforeseen architecture makes of a packed row
            reason = str(error)
        log.warning("%s runs on the plain engine, one row at a time, because %s", spec.hf, reason)
    return PlainRunner(model, lens, device_of(spec))
