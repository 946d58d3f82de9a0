# RouteLLM's two models on MMLU. Both outcomes are logged, so neither server is ever contacted: only the gate runs.
version: 2
cost_unit: usd
models:
  gate: {hf: HuggingFaceTB/SmolLM2-135M-Instruct, revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac}
  # The prices only put the two in order. APGR and CPT do not depend on them.
  weak: {url: "http://localhost:8000/v1", name: Mixtral-8x7B, price: {input_per_million: 1, output_per_million: 1}}
  strong: {url: "http://localhost:8000/v1", name: GPT-4, price: {input_per_million: 10, output_per_million: 10}}
gate: {model: gate, layout: shared}
generation: {system: "Give only the answer, in a few words.", max_tokens: 1}
routes:
  - {name: weak, model: weak}
  - {name: strong, model: strong}
