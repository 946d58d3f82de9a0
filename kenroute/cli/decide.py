"""`kenroute decide`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kenroute.cli import answering
from kenroute.cli.answering import DocsOption, InputOption, JsonOption, PolicyOption, QueryArgument
from kenroute.errors import InputError, KenrouteError
from kenroute.messages.queries import Query
from kenroute.storage import claim, output

if TYPE_CHECKING:
    from kenroute.measures.workbench import Workbench


def decide(
    query: QueryArgument = None,
    file: InputOption = None,
    policy: PolicyOption = None,
    docs: DocsOption = None,
    local: answering.LocalOption = None,
    escalate_to: answering.EscalateOption = None,
    prices: answering.PricesOption = None,
    as_json: JsonOption = False,
    plot: Annotated[Path | None, typer.Option(help="Write the layer-by-token map of P(Yes) to this PNG.")] = None,
) -> None:
    """Choose a route without generating anything."""
    asked = answering.read_queries(query, file)
    if plot and file:
        raise InputError("--plot draws one question's map; give the question itself, not --input")
    claim([plot] if plot else [], reads=docs or (), by="decide")
    chosen = answering.chosen_policy(policy, local, [escalate_to], prices)
    router = answering.open_router(chosen, docs, _pack_weights=isinstance(asked, list) and len(asked) > 1)
    if plot and isinstance(asked, Query):
        _draw(router._bench, asked, plot)
    answering.run(router, asked, as_json, decide_only=True, every_step=True)


def _draw(bench: "Workbench", query: Query, path: Path) -> None:
    from matplotlib.figure import Figure

    from kenroute.measures.case import Case
    from kenroute.measures.inside.gate import ASSESSMENT, Layout, read_gate
    from kenroute.signals.evidence import Assessment
    from kenroute.signals.methods.internal_confidence import internal_confidence, p_yes_map

    if not bench.policy.gate_gives_states:
        raise InputError("--plot draws a map of hidden states, so the gate's model needs `hf` or `gguf`")
    found = read_gate(bench, [Assessment], [Case(query, will_answer=False)])[0][Assessment].evidence
    if isinstance(found, KenrouteError):
        raise found
    assert isinstance(found, Assessment)
    p, engine = p_yes_map(found.margins), bench.local().engine
    ids = Layout(bench.policy, engine, query).ids(ASSESSMENT)[-len(p) :]
    score = internal_confidence(found, bench.policy.options("internal_confidence"))

    figure = Figure(figsize=(9, 1.8 + 0.3 * len(p)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(p, vmin=0, vmax=1, cmap="RdBu", aspect="auto"), label="P(Yes)")
    axes.set_yticks(range(len(p)), [repr(engine.chat.token_text(i))[1:-1] for i in ids], parse_math=False)
    axes.set(xlabel="hidden state (0 is the embedding)", ylabel="last tokens of the prompt")
    axes.set_title(f"{' '.join(query.question.split())[:80]}\nInternal Confidence {score:.3f}", parse_math=False)
    with output(path, "decide") as draft:
        figure.savefig(draft, format="png", dpi=130)
