"""How many tokens a request has. It is an estimate, since the model that will read it is not chosen yet."""

from kenroute.messages.queries import Query
from kenroute.models.backend import Prompt
from kenroute.models.remote.tokens import MEDIA_TOKENS, measure
from kenroute.records import Json
from kenroute.serving.apis.messages import Messages
from kenroute.serving.apis.responses import Responses


def counted(query: Query) -> Json:
    size = measure(Prompt(query.messages, query.settings))
    return {"input_tokens": size.tokens + size.media * MEDIA_TOKENS}


class CountMessages(Messages):
    path, name = "/v1/messages/count_tokens", "count_tokens"

    def at_once(self) -> Json:
        return counted(self.query)


class CountResponses(Responses):
    path, name = "/v1/responses/input_tokens", "input_tokens"

    def at_once(self) -> Json:
        return {"object": "response.input_tokens", **counted(self.query)}
