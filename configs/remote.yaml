# A local small model in front of any OpenAI-compatible server.
# It is here to show the papers' method: Internal Confidence decides and GLU verifies, with no training. On a model
# this small, Internal Confidence is close to chance (docs/results.md), so for real work start from `default`.
# Each threshold is a quantile measured on SciQ and TriviaQA questions.
version: 2
cost_unit: usd  # the local model is free
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
  large:
    url: http://localhost:11434/v1  # Ollama's address; put your own server's here
    name: llama3.1:70b
    # api_key_env: LARGE_KEY  # the variable that holds the key, which is never written in this file
    price: {input_per_million: 0.6, output_per_million: 0.8}  # an example; put yours here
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
    when: {structured: {below: 1}, internal_confidence: {at_least: 0.796}}  # no tools or JSON; the median
    never_verified: true
    verify: {glu: {at_least: -0.085}}  # the upper quartile
  # GLU needs a local model. If the server gives log-probabilities, `kenroute sweep` can find a threshold for
  # `verify: {mean_logprob: ...}` here; without one, this route never abstains.
  - name: strong
    model: large
abstain: {message: "I don't know."}
limits: {deadline_seconds: 120}
