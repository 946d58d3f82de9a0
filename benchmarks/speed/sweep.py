"""Time and peak memory of a cross-fitted `kenroute sweep` on made-up runs of three routes, by number of rows.

python -m benchmarks.speed.sweep [--rows 2500 5000 10000] [--width 960]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.support.synthetic import make_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[2500, 5000, 10000])
    parser.add_argument("--width", type=int, default=960, help="of each of the two hidden states")
    options = parser.parse_args()
    print("| Rows | Seconds | CPU seconds | Peak memory, MB |\n|---|---|---|---|")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            with ProcessPoolExecutor(1) as pool:  # a child would inherit this process's peak memory
                run = pool.submit(make_run, Path(folder, "made.run"), rows, width=options.width).result()
            command = [sys.executable, "-c", "from kenroute.cli.main import main; main()", "sweep", str(run)]
            start = time.perf_counter()
            child = subprocess.Popen(
                [*command, "--out", f"{folder}/out", "--max-cost", "60%"],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
            if status:
                sys.exit(child.communicate()[1].decode())
            megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            print(
                f"| {rows:,} | {seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {megabytes:,.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
