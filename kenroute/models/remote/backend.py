"""A model behind a URL."""

import json
from contextlib import aclosing

from kenroute.errors import InputError, KenrouteError, RemoteError, TooLong, Unsupported
from kenroute.messages.bodies import as_json
from kenroute.models.backend import Prompt
from kenroute.models.remote.adapting import Adapter
from kenroute.models.remote.apis import Api
from kenroute.models.remote.attempts import AttemptingBackend
from kenroute.models.remote.billing.bill import BillingTerms
from kenroute.models.remote.failures import RateLimited, StatusError, scrub, status_error
from kenroute.models.remote.lessons import Lessons
from kenroute.models.remote.replies.reply import Reply
from kenroute.models.remote.spec import RemoteSpec
from kenroute.models.remote.tokens import measure
from kenroute.models.remote.transport import Transport
from kenroute.storage import digest

_SHORTEST_ANSWER = 256  # tokens; a higher limit is lowered to what the context leaves
_USUAL_LIMIT = 32_000  # where an API needs one


class RemoteBackend(AttemptingBackend):
    def __init__(self, spec: RemoteSpec) -> None:
        self.spec = spec
        self._transport = Transport(spec)
        terms = BillingTerms(spec.name, spec.url, spec.extra_body, spec.context_tokens or 0, spec.thinking_tokens)
        maker = digest([spec.url, spec.name])[:8]
        super().__init__(terms, maker, self._transport.label, spec.retries, spec.concurrency, spec.cooldown_seconds)

    def refusal(self, prompt: Prompt) -> Unsupported | None:
        spec, messages = self.spec, prompt.messages
        if not spec.tools and (prompt.settings.tools or any(m.tool_calls or m.role == "tool" for m in messages)):
            return Unsupported(f"{self.name} takes no tools (tools: false)")
        if not spec.images and prompt.media:
            return Unsupported(f"{self.name} takes text only (images: false)")
        if spec.context_tokens:
            needed = measure(prompt).tokens + min(prompt.settings.max_tokens or 0, _SHORTEST_ANSWER)
            if needed > spec.context_tokens:
                return TooLong(
                    f"the prompt and a short answer come to about {needed:,} tokens, and {self.name} takes "
                    f"{spec.context_tokens:,}; shorten it or add a model with a larger context"
                )
        return None

    def passes_through(self, prompt: Prompt) -> bool:
        return Adapter(self.spec, prompt, self._learned.lessons_for(prompt)).passes

    def load(self) -> None:
        """Check the key, the proxy and the certificates. Nothing is sent."""
        self._transport.key()
        _ = self._transport.options

    def _learn(self, refusal: StatusError, reply: Reply, lessons: Lessons) -> bool:
        return Adapter(self.spec, reply.prompt, lessons).learn(refusal, reply.limit, reply.streamed)

    def _limit(self, prompt: Prompt, wanted: int, lessons: Lessons) -> int:
        needs_one = not wanted and Adapter(self.spec, prompt, lessons).name == "messages"
        return super()._limit(prompt, _USUAL_LIMIT if needs_one else wanted, lessons)

    async def _send(self, reply: Reply, lessons: Lessons) -> None:
        adapter = Adapter(self.spec, reply.prompt, lessons)
        try:
            fields = adapter.body(reply.limit, reply.streamed)
            body = as_json(fields) if adapter.passes else json.dumps(fields, allow_nan=False).encode()
        except Unsupported:
            reply.free = True
            raise
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            reply.free = True
            problem = f"the request has a wrong shape or is not valid JSON ({error!r})"
            raise InputError(f"{problem}; check its tools and content parts") from None
        api, is_first = adapter.api, True
        reply.passes, reply.changes = adapter.passes, adapter.changes
        async with aclosing(self._transport.post(api.PATH, adapter.headers, body, reply)) as events:
            async for data, whole in events:
                self._read(reply, api, data, whole, is_first)
                is_first = False
                if await reply.stopped():
                    break

    def _read(self, reply: Reply, api: Api, data: bytes, whole: bool, is_first: bool) -> None:
        transport = self._transport
        try:
            body = json.loads(data)
            if isinstance(body, list) and "error" in body[0]:  # Gemini
                body = body[0]
            failure = api.failure(body)
            if not failure:
                return api.read(reply, body, whole)
            reply.count(failure.get("usage") or body.get("usage"))
        except KenrouteError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            quotation = scrub(data[:2000].decode(errors="replace"), transport.key())
            problem = f"sent something that is not a chat completion ({quotation}); check the url or try again"
            error: KenrouteError = RemoteError(f"{transport.label} {problem}", retryable=True)
        else:
            error = status_error(transport.label, 200, {}, failure, transport.key(), reply.prompt)
            # A stream that breaks down after its start may have thought unseen for a long time.
            broke_down = not is_first and error.retryable and not isinstance(error, RateLimited)
            reply.free = not (reply.has_output or broke_down)
        raise error
