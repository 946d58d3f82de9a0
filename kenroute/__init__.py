"""Route each query to the cheapest route that can answer it, and verify the answer."""

from typing import TYPE_CHECKING

from kenroute.errors import InputError, KenrouteError
from kenroute.lazy import exports

if TYPE_CHECKING:
    from kenroute.integrations.chat_router import ChatRouter
    from kenroute.integrations.faiss_retriever import FaissRetriever
    from kenroute.records import Decision, Result
    from kenroute.router.router import Router
    from kenroute.signals.registry import register_signal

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

__getattr__ = exports(
    __name__,
    {
        "ChatRouter": "integrations.chat_router",
        "Decision": "records",
        "FaissRetriever": "integrations.faiss_retriever",
        "Result": "records",
        "Router": "router.router",
        "register_signal": "signals.registry",
    },
)
