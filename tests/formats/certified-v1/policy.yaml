# Written by `kenroute sweep` for: max_cost 0.0866255, max_error 0.25.
# Any edit voids the certificate.
version: 1
models:
  small: {hf: made-up/small}
  large: {hf: made-up/large}
retrievers:
  docs: {}
gate: {model: small, layout: shared, profile: policy.profile}
routes:
- name: grounded
  model: small
  retriever: docs
  when:
    retrieval_score: {at_least: 0.7652}
  verify:
    answer_confidence: {at_least: 0.5619}
- name: strong
  model: large
  verify:
    answer_confidence: {at_least: 0.5878}
certificate: {max_error: 0.25, delta: 0.1, grader: contains, rows: 500, answered: 326,
  wrong: 67, seal: v1-63e76ba2adc7b8a6}
