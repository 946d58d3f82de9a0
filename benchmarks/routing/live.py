"""Serve the policy that a sweep wrote, and compare its routes and cost with what the sweep predicted.

python -m benchmarks.routing.live report QUESTIONS.jsonl
"""

import argparse
import json
from pathlib import Path

from kenroute import Router
from kenroute.evaluation.sources.questions.rows import read_rows

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="the folder that `kenroute sweep --test` wrote")
    parser.add_argument("questions", type=Path, help="the file that the test run was recorded from")
    parser.add_argument("--rows", type=int, default=100)
    arguments = parser.parse_args()
    predicted = {row["id"]: row for row in json.loads((arguments.report / "sweep.json").read_text())["policy"]["rows"]}
    rows = [row for row in read_rows(arguments.questions) if row.id in predicted][: arguments.rows]
    results = Router(arguments.report / "policy.yaml").ask_many([row.query for row in rows])
    same = sum(result.route == predicted[row.id]["route"] for row, result in zip(rows, results, strict=True))
    served, expected = sum(result.cost.total for result in results), sum(predicted[row.id]["cost"] for row in rows)
    print(f"the predicted route on {same} of {len(rows)} rows")
    print(f"cost {served:.4f} against a predicted {expected:.4f}: {served / expected - 1:+.3%}")
