"""A local model's `query_state` for each question of a pool, for benchmarks/routing/pool.py --states.

python -m benchmarks.routing.pool_states POOL.jsonl.gz STATES.npy [--model HuggingFaceTB/SmolLM2-135M-Instruct]

It reads the same layer and tokens as the gate, but in bfloat16 batches and without the layers above, which is several
times faster on a CPU. Run it again to resume.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.support.reporting import read_jsonl
from kenroute.measures.inside.capture import feature_layer
from kenroute.models.loading.hub import fetch

BATCH_TOKENS = 1536


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    folder = fetch(options.model, None)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder, dtype=torch.bfloat16)
    model.layers, model.norm = model.layers[: feature_layer(len(model.layers))], torch.nn.Identity()
    opening = tokenizer.encode("<|im_start|>user\n")
    rows = [opening + tokenizer.encode(row["question"]) for row in read_jsonl(options.pool)]
    mode, shape = "r+" if options.out.exists() else "w+", (len(rows), model.config.hidden_size)
    states = np.lib.format.open_memmap(options.out, mode, np.float32, shape)
    todo = sorted(np.flatnonzero(~states.any(axis=1)), key=lambda i: -len(rows[i]))
    while todo:
        width = len(rows[todo[0]])
        size = max(1, BATCH_TOKENS // width)
        batch, todo = todo[:size], todo[size:]
        ids = torch.tensor([rows[i] + [0] * (width - len(rows[i])) for i in batch])
        with torch.inference_mode():
            hidden = model(ids, use_cache=False).last_hidden_state.float()
        states[batch] = [hidden[at, len(opening) : len(rows[i])].mean(0).numpy() for at, i in enumerate(batch)]
    states.flush()


if __name__ == "__main__":
    main()
