"""From a file of questions to a policy that costs at most 60% of the large model.

    python examples/cost_against_accuracy.py QUESTIONS [POLICY]

The questions need gold answers; a few hundred give useful intervals. Run it again to resume the recording.
"""

import sys

from kenroute import KenrouteError
from kenroute.evaluation import record, sweep

if len(sys.argv) not in (2, 3):
    sys.exit(__doc__)
questions, policy = sys.argv[1], sys.argv[2] if len(sys.argv) == 3 else None

try:
    # To use your own LangChain model, add models={"large": your_chat_model}.
    record(
        questions,
        policy=policy,
        out="questions.run",
        on_note=print,
        confirm=lambda estimate: input("Go on? [y/N] ") == "y",
    )
    found = sweep("questions.run", out="report", max_cost="60%")
except KenrouteError as error:
    sys.exit(f"error: {error}")

measure = found["measure"]
print(f"\n{'':<16}{found['unit'] + ' a query':>14}{measure:>10}")
points = [(f"always {name}", point) for name, point in found["always"].items()]
for label, point in points + [("routed", point) for point in found["frontier"]["routed"]]:
    print(f"{label:<16}{point['cost']['value']:>14.3g}{point[measure]['value']:>10.3f}")
print(f"\n{found['verdict']}\nSee report/report.html, and serve report/policy.yaml.")
