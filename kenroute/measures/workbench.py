"""A policy's models and retrievers, each made on first use."""

import copy
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kenroute.errors import PolicyError, suggest
from kenroute.models.backend import Backend, Identity
from kenroute.models.registry import open_backend
from kenroute.policies.schema import Policy
from kenroute.retrievers.retriever import Retriever

if TYPE_CHECKING:
    from kenroute.models.engine.backend import EngineBackend


class Workbench:
    """`models` and `retrievers` are the caller's LangChain objects. Packing weights takes seconds and halves the
    time of each step, so only a process that answers a single question turns `pack_weights` off.
    """

    def __init__(
        self,
        policy: Policy,
        models: Mapping[str, Any] | None = None,
        retrievers: Mapping[str, Any] | None = None,
        *,
        pack_weights: bool = True,
        max_retries: int | None = None,
    ) -> None:
        self.policy = policy
        self._pack_weights, self._max_retries = pack_weights, max_retries
        self._backends: dict[str, Backend] = {}
        self._retrievers: dict[str, Retriever] = {}
        self._lock = threading.Lock()
        for name, model in (models or {}).items():
            from kenroute.models.remote.langchain import LangChainBackend

            self._backends[name] = LangChainBackend(model)
        for name, retriever in (retrievers or {}).items():
            from kenroute.retrievers.foreign import ForeignRetriever

            if name not in policy.retrievers:
                raise PolicyError(
                    f"the policy has no retriever '{name}' to replace; {suggest(name, policy.retrievers)}"
                )
            self._retrievers[name] = ForeignRetriever(retriever)

    def under(self, policy: Policy) -> "Workbench":
        """The same models and retrievers, for another arrangement of routes."""
        other = copy.copy(self)
        other.policy = policy
        return other

    def backend(self, model: str) -> Backend:
        with self._lock:
            if model not in self._backends:
                self._backends[model] = self._new_backend(model)
            return self._backends[model]

    def local(self, model: str | None = None) -> "EngineBackend":
        """A local model; by default, the gate's."""
        from kenroute.models.engine.backend import EngineBackend

        name = model or self.policy.gate_model
        if not isinstance(backend := self.backend(name), EngineBackend):
            raise PolicyError(f"this signal needs a local model, and '{name}' is not one; give it `hf`")
        return backend

    def has_retriever(self, name: str) -> bool:
        return name in self._retrievers or self.policy.retrievers[name].index is not None

    def retriever(self, name: str) -> Retriever:
        from kenroute.retrievers.index import IndexRetriever

        with self._lock:
            if name not in self._retrievers and (index := self.policy.retrievers[name].index):
                self._retrievers[name] = IndexRetriever(index)
            return self._retrievers[name]

    def identity(self, model: str) -> Identity:
        """Loads no weights."""
        return self.backend(model).identity()

    def count_parameters(self, model: str) -> float:
        return self.backend(model).count_parameters()

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()

    def _new_backend(self, model: str) -> Backend:
        spec = self.policy.models[model]
        if self._max_retries is not None and "retries" in type(spec).model_fields:
            spec = spec.model_copy(update={"retries": self._max_retries})
        if (backend := open_backend(spec, pack_weights=self._pack_weights)) is None:
            raise PolicyError(
                f"model '{model}' has neither `hf` nor `url`; give it one, or pass a LangChain chat model as "
                f"models={{'{model}': ...}}"
            )
        return backend
