# Answers of a few words: a small model answers when it is likely to be right, a larger one when it is not, and otherwise
# the router abstains. It needs no key and runs on a CPU. Its profile was fitted on TriviaQA and Natural Questions.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
  # Downloaded (3.4 GB) and loaded on the first escalation.
  large: {hf: HuggingFaceTB/SmolLM2-1.7B-Instruct, revision: 31b70e2e869a7173562077fd711b654946d38674}
retrievers:
  # The documents come from --docs PATH. To keep an index, run `kenroute index` and add `index: ./my.index`.
  docs: {top_k: 2}
gate: {model: small, layout: shared, profile: ./short-answers.profile}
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
  # These two are skipped unless there are documents. The second is not verified.
  - name: grounded
    model: small
    retriever: docs
    when: {retrieval_score: {at_least: 0.45}}  # the 95th percentile of questions that the documents do not cover
    never_verified: true
    verify: {glu: {at_least: -0.124}}  # the 10th percentile of those that they do
  - name: grounded-strong
    model: large
    retriever: docs
    when: {retrieval_score: {at_least: 0.45}}  # the 95th percentile of questions that the documents do not cover
  # `confidence` and `answer_confidence` are probabilities of being right, before and after answering. They
  # were fitted on hard questions, so they run low. Raise the thresholds to abstain more and err less.
  - name: direct
    model: small
    when: {confidence: {at_least: 0.156}}  # the upper quartile
    never_verified: true
    verify: {answer_confidence: {at_least: 0.325}}  # the 90th percentile
  - name: strong
    model: large
    never_verified: true
    verify: {answer_confidence: {at_least: 0.242}}  # the median
abstain: {message: "I don't know."}
