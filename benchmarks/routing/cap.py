"""The bill under a spend cap, as a stand-in that bills hidden thinking, files and abandoned streams keeps it.

python -m benchmarks.routing.cap [--requests 2000] [--cap 35] [--seeds 1 2 3]
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks.support.biller import bill_under


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--cap", type=float, default=35.0, help="in dollars")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given = parser.parse_args()
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as folder:
            bill, outcomes = asyncio.run(bill_under(given.cap, Path(folder), given.requests, seed))
        print(f"seed {seed}: ${bill:.4f}, {bill / given.cap:.2%} of the cap; {dict(outcomes)}", flush=True)


if __name__ == "__main__":
    main()
