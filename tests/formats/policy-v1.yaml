version: 1
cost_unit: usd
models:
  small: {hf: org/small, revision: main, dtype: float32, device: cpu, quantize: int8, engine: tuned, template_options: {a: 1}}
  large:
    url: http://127.0.0.1:8000/v1
    name: large
    api_key_env: LARGE_KEY
    parameters: 70B
    price: {input_per_million: 0.6, output_per_million: 0.8}
retrievers:
  docs: {index: ./docs.index, top_k: 2}
gate: {model: small, layout: paper, cost_weight: 0.1}
signals:
  internal_confidence:
    prompt: {system: Do you know?, user: "Question: {query}"}
    examples: [{query: What is 1 + 1?, answer: Yes}]
    words: [Yes, No]
    positions: 6
    centre: {position: -1, layer: 0}
    locality: 1
    lens: normed
  first_token_entropy: {prompt: {system: Answer alone., user: "{query}"}, examples: []}
  glu: {top_k: 10, worst_tokens: 10}
generation:
  system: Be brief.
  examples: [{query: What is 1 + 1?, answer: "2", passage: One and one make two.}]
  with_passages: "{passages}\n{query}"
  max_tokens: 64
  temperature: 0
  stop: ["\n\n"]
routes:
  - name: direct
    model: small
    when: {query_tokens: {below: 500}, any: [{internal_confidence: {at_least: 0.6}}, {first_token_entropy: {below: 2}}]}
    verify: {glu: {at_least: -0.1}}
  - {name: grounded, model: small, retriever: docs, when: {retrieval_score: {at_least: 0.5}}}
  - {name: strong, model: large, generation: {max_tokens: 512}, verify: {mean_logprob: {at_least: -0.7}}}
abstain: {message: No idea.}
limits: {deadline_seconds: 30, max_cost_per_request: 0.01, max_cost_per_period: 5, period: month, ledger: ./spend.json}
