"""Answer questions from the made-up handbook, and show how each was routed."""

from pathlib import Path

from kenroute import KenrouteError, Router

QUESTIONS = ["What is the capital of France?", "How many days of annual leave do employees get?"]

router = Router(docs=Path(__file__).parent / "handbook")
for question, result in zip(QUESTIONS, router.ask_many(QUESTIONS), strict=True):
    if isinstance(result, KenrouteError):
        print(f"{question}\n  failed: {result}")
        continue
    print(f"{question}\n  {result.answer} ({result.action}, {result.cost.total:.3f} {result.cost.unit})")
    for step in result.steps:
        print(f"  {step.route}: {step.outcome}, {step.reason}")
    for passage in result.sources:
        print(f"  source: {passage.source}")
