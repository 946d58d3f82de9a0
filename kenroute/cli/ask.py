"""`kenroute ask`."""

from kenroute.cli import answering


def ask(
    query: answering.QueryArgument = None,
    file: answering.InputOption = None,
    policy: answering.PolicyOption = None,
    docs: answering.DocsOption = None,
    as_json: answering.JsonOption = False,
    steps: answering.StepsOption = False,
) -> None:
    """Answer a question, or a file of them."""
    rows = answering.read_queries(query, file)
    router = answering.open_router(policy, docs, _pack_weights=len(rows) > 1)
    answering.run_rows(router, rows, as_json=as_json, decide_only=False, every_step=steps)
