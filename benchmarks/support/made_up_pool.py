"""Made-up logs of hosted models, in which one kind of evidence pays and the others do not."""

import numpy as np
from scipy.special import expit

TOPICS = ("football", "cooking", "chemistry", "tax law", "painting", "astronomy")


def make_pool(kind: str, rows: int, models: int = 4, seed: int = 0) -> tuple[list[dict], dict]:
    """The rows and the prices. Each model costs more than the one before and knows more.

    logprobs: short answers to long prompts; a model knows when it is unsure, no draft is cheap, and
        models share their mistakes.
    opinions: long answers with no log-probabilities, and mistakes that differ.
    prompt: the topic tells how hard a question is, and the answers tell nothing.
    """
    rng, names = np.random.default_rng(seed), [f"model-{n}" for n in range(models)]
    rates, skills = np.geomspace(0.7 if kind == "logprobs" else 0.1, 5, models), np.linspace(0.6, 2.6, models)
    rates[1] = min(rates[1], 1.5 * rates[0])
    prices = {
        n: {"input_per_million": r, "output_per_million": 4 * r} for n, r in zip(names, rates.tolist(), strict=True)
    }
    made = []
    for number in range(rows):
        topic = int(rng.integers(len(TOPICS)))
        hardness = 1.2 * (topic - 3.5) if kind == "prompt" else 1.5 * rng.normal()
        outcomes = {}
        for name, skill in zip(names, skills, strict=True):
            margin = skill - hardness + 0.7 * rng.normal()
            is_right = bool(rng.random() < expit(2 * margin))
            result = number if is_right else -number - 1 - (int(rng.integers(1000)) if kind == "opinions" else 0)
            outcome = {"correct": is_right, "answer": str(result), "input_tokens": 600, "output_tokens": 3}
            if kind == "opinions":
                length = int(rng.integers(100, 300))
                outcome |= {"answer": f"{name} works it out.\nThe answer is {result}.", "output_tokens": length}
            elif kind == "logprobs":  # crowded just below 0, as real ones are
                outcome["mean_logprob"] = -float(np.logaddexp(0, -3 - 2 * margin + rng.normal()))
            else:
                outcome["answer"] = "It depends."
            outcomes[name] = outcome
        made.append(
            {"id": str(number), "question": f"Question {seed}-{number} on {TOPICS[topic]}", "outcomes": outcomes}
        )
    return made, prices
