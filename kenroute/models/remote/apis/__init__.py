"""The wire formats in which a URL model can be called. To add one, write its module and list it here."""

from types import ModuleType

from kenroute.models.remote.apis import completions, responses

# Each has PATH, request(prompt, fields, streamed), failure(body) and read(reply, body, whole).
Api = ModuleType
APIS: dict[str | None, Api] = {None: completions, "chat": completions, "responses": responses}  # by a spec's `api`
