"""Whether samples tell right from wrong where GLU is in doubt, under the `doubtful-band` policy.

    python -m benchmarks.papers.doubtful_band fit.run test.run --work band.work

The runs are the leaderboard's. They only point out the questions whose GLU lies in the band, which the policy's first
route then answers and samples as it does in service.
"""

import argparse
from pathlib import Path

import numpy as np
import yaml

from benchmarks.support.reporting import ask_all, figure, kept, markdown, share
from kenroute import Router
from kenroute.evaluation.fitting.statistics import auroc
from kenroute.evaluation.runs.columns import Table, tabulate
from kenroute.evaluation.runs.run import Run
from kenroute.grading.words import contains
from kenroute.policies.loading import load_policy
from kenroute.signals.signal import Key
from kenroute.storage import write_text


def sampled(table: Table, given: argparse.Namespace) -> dict[str, np.ndarray]:
    """The signals, grade and sampling cost of the first answers in the band."""
    policy = load_policy("doubtful-band").to_dict()
    route = policy["routes"][0]
    low, high = (condition["glu"]["at_least"] for condition in (route["verify"], route["verify"]["any"][0]))
    route["verify"] = {"glu": {"at_least": low, "below": high}, "semantic_entropy": {"at_least": 0}}
    write_text(given.work / "policy.yaml", yaml.safe_dump(policy := policy | {"routes": [route]}))

    def ask(some: list[dict]) -> list[dict | None]:
        found = []
        for row, result in zip(some, ask_all(router, some), strict=True):
            cost = result.cost.total - result.cost.parts["answer:direct"]
            right = contains(result.answer, row["answers"])
            found.append({**result.signals, "cost": cost, "right": right} if result.verified else None)
        return found

    glu = table.signals[Key("glu", "direct")].values[:, 0]
    rows = [row for row, value in zip(table.rows, glu, strict=True) if low <= value < high][: given.rows]
    with Router.from_yaml(given.work / "policy.yaml") as router:
        asked = [{"question": row.question, "answers": row.answers} for row in rows]
        found = list(filter(None, kept(given.work, policy, asked, ask, 16)))
    return {name: np.array([one[name] for one in found]) for name in found[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fit", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps each question's figures")
    parser.add_argument("--rows", type=int, default=100, help="in the band, from each run")
    given = parser.parse_args()

    tables = [tabulate(Run.open(folder)) for folder in (given.fit, given.test)]
    fit, test = (sampled(table, given) for table in tables)
    bound, lines = load_policy("doubtful-band").routes[0].verify.any[1].bounds["semantic_entropy"].below, []
    for name, found in (("Fitting", fit), ("Held out", test)):
        right, entropy = found["right"], found["semantic_entropy"]
        areas = [figure(auroc(scores, right, np.arange(len(right)))) for scores in (-entropy, found["glu"])]
        passed = entropy < bound
        lines.append([name, len(right), *areas, passed.sum(), share(right[passed]), share(right[~passed])])
    print(
        f"The policy's bound on the entropy is {bound:g}. The samples cost {test['cost'].mean():.2g} tflop "
        f"a question, and the large model's answer {tables[1].routes['strong'].mean_cost:.2g}.\n"
    )
    header = ["Rows", "Number", "AUROC, entropy", "AUROC, GLU", "Passed", "Right, of those", "Right, of the rest"]
    print(markdown(header, lines))


if __name__ == "__main__":
    main()
