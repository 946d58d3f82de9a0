# Adaptive RAG: answer from memory when the model says that it knows, else from the documents, else abstain.
# It is here to show the papers' method: Internal Confidence decides and GLU verifies, with no training. On a model
# this small, Internal Confidence is close to chance (docs/results.md), so for real work start from `default`.
# Each of their thresholds is a quantile measured on SciQ and TriviaQA questions.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
retrievers:
  # The documents come from --docs PATH. To keep an index, run `kenroute index` and add `index: ./my.index`.
  docs: {top_k: 3, read_tokens: 512}
gate: {model: small, layout: paper}
generation:
  # The thresholds below hold for this prompt and these models. After changing either, fit them again with
  # `kenroute record`, `calibrate` and `sweep`.
  system: Give only the answer, in a few words.
  examples:  # the passages are shown only on routes that retrieve
    - query: What is the capital of Japan?
      answer: Tokyo
      passage: Japan is an island country in East Asia. Its capital and largest city is Tokyo.
    - query: What gas do plants absorb?
      answer: carbon dioxide
      passage: During photosynthesis, plants take in carbon dioxide and release oxygen.
  max_tokens: 64
caveat: {}  # its checks drop many wrong answers, but leave more than one in ten. So each answer says that it is unverified
routes:
  - name: direct
    model: small
    when: {internal_confidence: {at_least: 0.796}}  # the median
    never_verified: true
    verify: {glu: {at_least: -0.085}}  # the upper quartile
  - name: grounded
    model: small
    retriever: docs
    when: {coverage: {at_least: 0}}
    never_verified: true
    verify: {passage_support: {at_least: 0.5}}  # downloads two small models (0.5 GB) on first use
abstain: {message: "I don't know."}
