"""Every kind of back end. To add one, write its folder and list it here."""

from typing import TYPE_CHECKING

from kenroute.models.gguf.spec import GgufSpec
from kenroute.models.remote.spec import RemoteSpec
from kenroute.models.specs import ModelSpec
from kenroute.models.torch.spec import LocalSpec

if TYPE_CHECKING:
    from kenroute.models.backend import Backend

# A policy's model is of the first kind whose `key` it has. With none of them, the caller supplies it.
SPECS: tuple[type[ModelSpec], ...] = (GgufSpec, LocalSpec, RemoteSpec)


def open_backend(spec: ModelSpec, *, pack_weights: bool = True) -> "Backend | None":
    """With no weights loaded. None if the caller must supply it. Only that kind's libraries are imported."""
    if isinstance(spec, GgufSpec):
        from kenroute.models.gguf.backend import GgufBackend

        return GgufBackend(spec)
    if isinstance(spec, LocalSpec):
        from kenroute.models.torch.backend import LocalBackend

        return LocalBackend(spec, pack_weights=pack_weights)
    if isinstance(spec, RemoteSpec):
        from kenroute.models.remote.backend import RemoteBackend

        return RemoteBackend(spec)
    return None
