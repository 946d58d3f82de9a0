"""Route each query to the cheapest route that can answer it, and verify the answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kenroute.errors import InputError, KenrouteError

if TYPE_CHECKING:
    from kenroute.integrations.chat_router import ChatRouter
    from kenroute.integrations.faiss_retriever import FaissRetriever
    from kenroute.records import Decision, Result
    from kenroute.router.router import Router
    from kenroute.signals.custom import register_signal

__all__ = [
    "ChatRouter",
    "Decision",
    "FaissRetriever",
    "InputError",
    "KenrouteError",
    "Result",
    "Router",
    "register_signal",
]

# Imported on first use, so that `kenroute --help` stays quick.
_HOMES = {
    "ChatRouter": "kenroute.integrations.chat_router",
    "Decision": "kenroute.records",
    "FaissRetriever": "kenroute.integrations.faiss_retriever",
    "Result": "kenroute.records",
    "Router": "kenroute.router.router",
    "register_signal": "kenroute.signals.custom",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kenroute' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
