"""`kenroute ask`."""

from kenroute.cli import answering


def ask(
    query: answering.QueryArgument = None,
    file: answering.InputOption = None,
    policy: answering.PolicyOption = None,
    docs: answering.DocsOption = None,
    local: answering.LocalOption = None,
    escalate_to: answering.EscalateOption = None,
    prices: answering.PricesOption = None,
    as_json: answering.JsonOption = False,
    steps: answering.StepsOption = False,
) -> None:
    """Answer a question, or a file of them."""
    asked = answering.read_queries(query, file)
    chosen = answering.chosen_policy(policy, local, [escalate_to], prices)
    router = answering.open_router(chosen, docs, _pack_weights=isinstance(asked, list) and len(asked) > 1)
    answering.run(router, asked, as_json, decide_only=False, every_step=steps)
