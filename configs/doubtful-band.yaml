# A cascade that buys a second opinion only when it is in doubt. A high GLU accepts the small model's answer and a low
# one rejects it. In between, further answers are sampled, and it is accepted if they agree in meaning.
# With these small models the samples cost more than escalating, and tell little: see docs/research/studies.md.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
  # Downloaded (3.4 GB) and loaded on the first escalation.
  large: {hf: HuggingFaceTB/SmolLM2-1.7B-Instruct, revision: 31b70e2e869a7173562077fd711b654946d38674}
signals:
  # Downloads an NLI model (0.3 GB) on first use. docs/research/methods.md has the options.
  semantic_entropy: {samples: 6, max_tokens: 12, steering: {candidates: 4}}
generation:
  # The GLU thresholds below are quantiles on SciQ and TriviaQA questions, under this prompt and these models.
  system: Give only the answer, in a few words.
  examples:
    - {query: "What is the capital of Japan?", answer: Tokyo}
    - {query: "What gas do plants absorb?", answer: carbon dioxide}
  max_tokens: 64
caveat: {}  # its checks drop many wrong answers, but leave more than one in ten. So each answer says that it is unverified
routes:
  - name: direct
    model: small
    never_verified: true
    verify:
      glu: {at_least: -0.112}  # the median
      any:  # tried in order, so the second is computed only where the first fails
        - glu: {at_least: -0.085}  # the upper quartile
        - semantic_entropy: {below: 0.69}  # log 2, an even split between two meanings
  - name: strong
    model: large
    never_verified: true
    verify: {glu: {at_least: -0.12}}  # the lower quartile
abstain: {message: "I don't know."}
