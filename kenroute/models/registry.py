"""Every kind of back end. To add one, write its folder and list its spec here."""

from kenroute.models.gguf.spec import GgufSpec
from kenroute.models.remote.spec import RemoteSpec
from kenroute.models.specs import ModelSpec
from kenroute.models.torch.spec import LocalSpec

# A policy's model is of the first kind whose `key` it has. With none of them, the caller supplies it.
SPECS: tuple[type[ModelSpec], ...] = (GgufSpec, LocalSpec, RemoteSpec)
