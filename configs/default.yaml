# The default: one local model is the gate and the answerer. It needs no key and no GPU.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM3-3B, revision: fcdab600285a1a9288ed2b08a38e2499bb9cca79, quantize: auto, parameters: 3.075B}
retrievers:
  docs: {top_k: 3, read_tokens: 512}  # from --docs PATH, or add `index: ./my.index`
gate: {layout: shared, profile: ./default.profile}  # fitted for this model and these prompts
signals:
  internal_confidence: {prompt: {system: "Do you know the answer? Reply Yes or No."}, centre: {position: 3, layer: 32}}
generation:
  system: You are a helpful assistant. Do what is asked, with no preamble, and keep it concise.
  with_passages: "{passages}\n\nAnswer from the passages above, in whole sentences.\n\nQuestion: {query}"
  max_tokens: 1024
routes:
  - name: grounded  # your documents cover it
    model: small
    retriever: docs
    when: {coverage: {at_least: 0}}
    <<: &supported
      verify: {any: [{passage_support: {at_least: 0.5}}, {structured: {at_least: 1}}, {factual: {below: 0.5}}]}
      verified_if: {passage_support: {at_least: 0.5}}
      if_rejected: verified  # only a verified answer from memory may follow
  - name: unknown-code  # it is on their subject, and names a code that they lack
    abstain: true
    retriever: docs
    when: {coverage: {below: -0.99}, retrieval_score: {at_least: 0.5}, structured: {below: 1}, claims: {at_least: 0.5}}
  - name: pasted  # the prompt holds tool results, or passages to answer from
    model: small
    when: {any: [{tool_results: {at_least: 1}}, {pasted_passages: {at_least: 1}, claims: {at_least: 0.5}}]}
    <<: *supported
  - name: structured  # tools and JSON
    model: small
    when: {structured: {at_least: 1}}
  - name: fact  # from memory. The two confidences are chances of being right, before and after answering
    model: small
    when: {structured: {below: 1}, factual: {at_least: 0.5}, time_sensitive: {below: 0.8}, confidence: {at_least: 0.15}}
    verify: {any: [{answer_confidence: {at_least: 0.5}}, {factual: {below: 0.8}}]}
    verified_if:
      answer_confidence: {at_least: 0.8}
      time_sensitive: {below: 0.5}
      answer_tokens: {below: 41}  # a longer answer says more than the one fact that was graded
      passage_overlap: {below: 0.5}  # it was not copied from the prompt
  - name: open  # chat, writing, explanations and code
    model: small
    when: {factual: {below: 0.5}}
caveat: {when: {claims: {at_least: 0.5}}}
