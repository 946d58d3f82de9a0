version: 2
models:
  mini:
    url: http://127.0.0.1:9/v1
    name: made-up-mini
    price: {input_per_million: 1000, output_per_million: 2000, cached_per_million: 100}
  flash: {url: "http://127.0.0.1:9/v1", name: made-up-flash, price: {input_per_million: 500, output_per_million: 500}}
  local: {gguf: made-up.gguf, hf: made-up/repository}
retrievers:
  docs: {top_k: 3, read_tokens: 512}
routes:
  - {name: early, model: mini, verify_after: 2, verify: {mean_logprob: {at_least: -0.5}}}
  - {name: agreed, model: mini, second_opinions: [flash], verify: {agreement: {at_least: 1}}}
  - name: grounded
    model: local
    retriever: docs
    when: {coverage: {at_least: 0}}
    verify: {passage_support: {at_least: 0.25}}
    verified_if: {passage_support: {at_least: 0.5}}
    if_rejected: abstain
