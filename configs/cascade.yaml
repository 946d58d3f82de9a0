# A two-model cascade: the small model, else the large one, else abstain.
# It is here to show the papers' method: Internal Confidence decides and GLU verifies, with no training. On a model
# this small, Internal Confidence is close to chance (docs/results.md), so for real work start from `default`.
# Each threshold is a quantile measured on SciQ and TriviaQA questions.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
  # Downloaded (3.4 GB) and loaded on the first escalation.
  large: {hf: HuggingFaceTB/SmolLM2-1.7B-Instruct, revision: 31b70e2e869a7173562077fd711b654946d38674}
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
  - name: strong
    model: large
    never_verified: true
    verify: {glu: {at_least: -0.12}}  # the lower quartile
abstain: {message: "I don't know."}
