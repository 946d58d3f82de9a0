"""Router and ChatRouter: load a policy, wire the parts, decide and ask."""

from typing import TYPE_CHECKING

from kenroute.lazy import exports

if TYPE_CHECKING:
    from kenroute.integrations.chat_router import ChatRouter
    from kenroute.router.router import Router

__all__ = ["ChatRouter", "Router"]
__getattr__ = exports(__name__, {"Router": "router.router", "ChatRouter": "integrations.chat_router"})
