"""A policy's models and retrievers, each made on first use."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kenroute.errors import PolicyError
from kenroute.models.backend import Backend, Identity
from kenroute.models.registry import open_backend
from kenroute.policies.schema import Policy
from kenroute.retrievers.retriever import Retriever

if TYPE_CHECKING:
    from kenroute.models.engine.backend import EngineBackend

Supplied = Mapping[str, Any] | None  # the caller's own LangChain objects, by the policy's names


class Stock:
    """The models and retrievers that are open, by name. Every arrangement of a policy's routes shares them.

    `models` and `retrievers` are the caller's LangChain objects. Packing weights takes seconds and halves the
    time of each step, so only a process that answers a single question turns `pack_weights` off.
    """

    def __init__(
        self,
        models: Supplied = None,
        retrievers: Supplied = None,
        *,
        pack_weights: bool = True,
        max_retries: int | None = None,
    ) -> None:
        self.pack_weights, self.max_retries = pack_weights, max_retries
        self.backends: dict[str, Backend] = {}
        self.retrievers: dict[str, Retriever] = {}
        self.lock = threading.Lock()
        for name, model in (models or {}).items():
            from kenroute.models.remote.langchain import LangChainBackend

            self.backends[name] = LangChainBackend(model)
        for name, retriever in (retrievers or {}).items():
            from kenroute.retrievers.foreign import ForeignRetriever

            self.retrievers[name] = ForeignRetriever(retriever)

    def close(self) -> None:
        for backend in self.backends.values():
            backend.close()


class Workbench:
    """A stock, as one policy sees it."""

    def __init__(self, policy: Policy, stock: Stock | None = None) -> None:
        self.policy, self.stock = policy, stock or Stock()

    def backend(self, model: str) -> Backend:
        with self.stock.lock:
            if model not in self.stock.backends:
                self.stock.backends[model] = self._new_backend(model)
            return self.stock.backends[model]

    def local(self, model: str | None = None) -> "EngineBackend":
        """A local model; by default, the gate's."""
        from kenroute.models.engine.backend import EngineBackend

        name = model or self.policy.gate_model
        backend = self.backend(name)
        if not isinstance(backend, EngineBackend):
            raise PolicyError(f"this signal needs a local model, and '{name}' is not one; give it `hf`")
        return backend

    def has_retriever(self, name: str) -> bool:
        return name in self.stock.retrievers or self.policy.retrievers[name].index is not None

    def retriever(self, name: str) -> Retriever:
        from kenroute.retrievers.index import IndexRetriever

        index, opened = self.policy.retrievers[name].index, self.stock.retrievers
        with self.stock.lock:
            if index and name not in opened:
                opened[name] = IndexRetriever(index)
            return opened[name]

    def identity(self, model: str) -> Identity:
        """Loads no weights."""
        return self.backend(model).identity()

    def _new_backend(self, model: str) -> Backend:
        spec, retries = self.policy.models[model], self.stock.max_retries
        if retries is not None and hasattr(spec, "retries"):
            spec = spec.changed(retries=retries)
        backend = open_backend(spec, pack_weights=self.stock.pack_weights)
        if backend is None:
            raise PolicyError(
                f"model '{model}' has neither `hf` nor `url`; give it one, or pass a LangChain chat model as "
                f"models={{'{model}': ...}}"
            )
        return backend
