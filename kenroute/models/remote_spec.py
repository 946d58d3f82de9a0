"""How a policy describes an OpenAI-compatible server."""

from kenroute.models.specs import ModelSpec


class RemoteSpec(ModelSpec):
    url: str
    name: str
    api_key_env: str | None = None
