# The default: a general assistant that needs no key and runs on a CPU. A question of fact is checked, and may end in
# "I don't know." Writing, summaries, code and chat are never refused, and never called verified.
version: 2
cost_unit: tflop
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951, dtype: bfloat16}
  # Downloaded (6.2 GB) and loaded when first needed. With under 7 GB of memory free, the small model serves alone.
  large:
    hf: HuggingFaceTB/SmolLM3-3B
    revision: fcdab600285a1a9288ed2b08a38e2499bb9cca79
    dtype: bfloat16
    parameters: 3.075B
retrievers:
  # The documents come from --docs PATH. To keep an index, run `kenroute index` and add `index: ./my.index`.
  docs: {top_k: 3, read_tokens: 512}
gate: {model: small, layout: shared, profile: ./default.profile}
# The profile was fitted for these models and this prompt, which the gate and the two routes for facts use.
generation:
  system: You are a helpful assistant. Answer in one short sentence.
  max_tokens: 1024
routes:
  # These three are skipped unless there are documents on the request's subject.
  - &grounded
    name: grounded
    model: large
    retriever: docs
    when: {coverage: {at_least: 0}}
    verify:
      any:
        - {structured: {at_least: 1}}
        - {passage_support: {at_least: 0.5}}
        - {factual: {below: 0.5}}
    verified_if: {passage_support: {at_least: 0.5}}
    if_rejected: abstain  # the model's memory knows no better than your documents
    generation:
      system: You are a helpful assistant. Answer from the passages, in whole sentences, and keep it concise.
  - {<<: *grounded, name: grounded-small, model: small}
  # A question on their subject that names a code which they lack.
  - name: unknown-code
    abstain: true
    retriever: docs
    when: {coverage: {below: -0.99}, retrieval_score: {at_least: 0.5}, structured: {below: 1}, factual: {at_least: 0.05}}

  # `confidence` and `answer_confidence` are probabilities of being right, before and after answering.
  # Raise the thresholds to abstain more and err less.
  - name: easy-fact
    model: small
    when: {structured: {below: 1}, factual: {at_least: 0.5}, confidence: {at_least: 0.5}}
    verify: {answer_confidence: {at_least: 0.85}}
    verify_after: 32
  - name: fact
    model: large
    when: {structured: {below: 1}, factual: {at_least: 0.5}}
    verify: {answer_confidence: {at_least: 0.5}}
    verified_if: {answer_confidence: {at_least: 0.75}}
    verify_after: 32
    if_rejected: abstain

  # Everything else, tool calls and JSON included.
  - name: open
    model: large
    generation: &open
      system: You are a helpful assistant. Do what is asked, with no preamble, and keep it concise.
  - name: open-small  # where the large model does not fit in memory
    model: small
    when: {any: [{structured: {at_least: 1}}, {factual: {below: 0.5}}]}
    generation: *open
abstain: {message: "I don't know."}
