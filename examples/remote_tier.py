"""Escalate from a local model to any OpenAI-compatible server, under a deadline and a spend cap.

    python examples/remote_tier.py http://localhost:11434/v1 llama3.1:70b "Who wrote Dracula?"

Set LARGE_KEY if the server needs a key.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import yaml

from kenroute import KenrouteError, Router

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("url")
parser.add_argument("name")
parser.add_argument("query")
parser.add_argument("--small", default="HuggingFaceTB/SmolLM2-360M-Instruct")
arguments = parser.parse_args()

# The price and the threshold only show the form; `kenroute sweep` finds a threshold from your own questions.
large = {"url": arguments.url, "name": arguments.name, "price": {"input_per_million": 0.6, "output_per_million": 0.8}}
if os.environ.get("LARGE_KEY"):
    large["api_key_env"] = "LARGE_KEY"
policy = {
    "cost_unit": "usd",
    "models": {"small": {"hf": arguments.small}, "large": large},
    "generation": {"max_tokens": 32},
    "routes": [
        {"name": "direct", "model": "small", "verify": {"mean_logprob": {"at_least": -0.2}}},
        {"name": "strong", "model": "large"},
    ],
    "limits": {"deadline_seconds": 300, "max_cost_per_request": 0.01},
}

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "policy.yaml")
    path.write_text(yaml.safe_dump(policy))
    try:
        result = Router.from_yaml(path).ask(arguments.query)
    except KenrouteError as error:
        sys.exit(str(error))

for step in result.steps:
    print(f"{step.route}: {step.outcome}, {step.reason}")
print(f"{result.answer}\ncost: {result.cost.total:.6f} {result.cost.unit}")
