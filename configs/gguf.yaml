# Two quantised models on llama.cpp, for short questions of fact. Needs: pip install "kenroute[gguf]"
# The small model answers where it is sure, and passes on what the large one may know. Either answer must pass GLU.
version: 2
cost_unit: tflop
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct-GGUF, gguf: smollm2-360m-instruct-q8_0.gguf}  # 0.4 GB
  # Downloaded (1.9 GB) and loaded on the first escalation.
  large: {hf: ggml-org/SmolLM3-3B-GGUF, gguf: SmolLM3-Q4_K_M.gguf, parameters: 3.075B}
gate: {model: small, layout: shared}
generation:
  # The thresholds below hold for this prompt and these two files. After changing any of them, fit the thresholds
  # again with `kenroute record` and `sweep`.
  system: Give only the answer, in a few words.
  examples:
    - {query: "What is the capital of Japan?", answer: Tokyo}
    - {query: "What gas do plants absorb?", answer: carbon dioxide}
  max_tokens: 64
caveat: {}  # its checks drop many wrong answers, but leave more than one in ten. So each answer says that it is unverified
routes:
  # Both signals come with the answer's own forward calls. Internal Confidence costs more, and is near chance here.
  - name: direct
    model: small
    when: {first_token_entropy: {below: 2.8}}  # the lower quartile on SciQ and TriviaQA questions
    never_verified: true
    verify: {glu: {at_least: -0.081}}  # the upper quartile
  - name: strong
    model: large
    when: {first_token_entropy: {below: 4.3}}  # the upper quartile: past it, the large model seldom knows either
    never_verified: true
    verify: {glu: {at_least: -0.054}}  # its median
