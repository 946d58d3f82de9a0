"""`kenroute ask`."""

from kenroute.cli import answering
from kenroute.cli.answering import DocsOption, InputOption, JsonOption, PolicyOption, QueryArgument, StepsOption


def ask(
    query: QueryArgument = None,
    file: InputOption = None,
    policy: PolicyOption = None,
    docs: DocsOption = None,
    as_json: JsonOption = False,
    steps: StepsOption = False,
) -> None:
    """Answer a question, or a file of them."""
    asked = answering.read_queries(query, file)
    router = answering.open_router(policy, docs, _pack_weights=isinstance(asked, list) and len(asked) > 1)
    answering.run(router, asked, as_json, decide_only=False, every_step=steps)
