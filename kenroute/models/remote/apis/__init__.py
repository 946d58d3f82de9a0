"""The wire formats in which a URL model can be called. To add one, write its module and list it here.

Each has PATH, HEADERS, HINTS (its fields that may go if they are refused), and these functions:

    request(prompt, fields, needs, streamed)   from the chat form of the prompt and its settings
    passed(prompt, changed, needs, streamed)   the caller's own body, with these settings changed; None removes one
    failure(body), read(reply, body, whole)
"""

from types import ModuleType

from kenroute.models.remote.apis import completions, messages, responses

Api = ModuleType
APIS: dict[str, Api] = {"chat": completions, "responses": responses, "messages": messages}
