"""CPU time and peak memory of `kenroute import` on a large made-up LiteLLM log, beside merely parsing its lines.

python -m benchmarks.speed.import_log --megabytes 1000
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SAMPLE = Path(__file__).with_name("litellm_call.json")  # as LiteLLM logged it


def write_log(path: Path, size: int) -> int:
    """Two models answer each prompt, far apart in the file. A call takes about 8 kB, most of it text."""
    call, dice = json.loads(SAMPLE.read_text()), random.Random(0)
    texts = [" ".join(dice.choices(["order", "refund", "the", "invoice", "late", "of"], k=550)) for _ in range(100)]
    prompts = size // 2 // (len(json.dumps(call)) + 2 * len(texts[0]))
    with path.open("w") as file:
        for model in ("gpt-4o", "gpt-4o-mini"):
            for number in range(prompts):
                call["messages"][-1]["content"] = f"{number}: {texts[number % 100]}"
                call["response"]["choices"][0]["message"]["content"] = dice.choice(texts)
                file.write(json.dumps(call | {"id": f"{model}-{number}", "model": model}) + "\n")
    return 2 * prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    with TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        calls = write_log(log, parser.parse_args().megabytes * 10**6)
        start = time.process_time()
        with log.open() as file:
            for line in file:
                json.loads(line)
        parsing = time.process_time() - start
        subprocess.run([sys.executable, "-m", "kenroute", "import", log, "--out", f"{folder}/rows.jsonl"], check=True)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds, peak = used.ru_utime + used.ru_stime, used.ru_maxrss / 1000
        print(
            f"{log.stat().st_size / 1e6:,.0f} MB, {calls:,} calls: {seconds:.0f} CPU seconds, "
            f"{seconds / parsing:.1f} times parsing alone; peak memory {peak:.0f} MB"
        )


if __name__ == "__main__":
    main()
