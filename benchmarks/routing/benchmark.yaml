# The setting of docs/results.md: short answers to SciQ and TriviaQA questions, with SciQ's passages to retrieve from.
# It has no conditions: `kenroute sweep` chooses them.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
  large: {hf: HuggingFaceTB/SmolLM2-1.7B-Instruct, revision: 31b70e2e869a7173562077fd711b654946d38674}
retrievers:
  docs: {index: ../../corpus.index, top_k: 1}  # chunks of 36 tokens
gate: {model: small, layout: shared}
generation:
  system: Give only the answer, in a few words.
  examples:
    - {query: "What is the capital of Japan?", answer: Tokyo}
    - {query: "What gas do plants absorb?", answer: carbon dioxide}
  max_tokens: 12
routes:
  - name: direct
    model: small
  - name: grounded
    model: small
    retriever: docs
    generation:
      with_passages: "{passages}\n{query}"
      examples:
        - passage: Japan is an island country in East Asia. Its capital and largest city is Tokyo.
          query: What is the capital of Japan?
          answer: Tokyo
        - passage: During photosynthesis, plants take in carbon dioxide and release oxygen.
          query: What gas do plants absorb?
          answer: carbon dioxide
        - passage: Water that soaks into the ground is stored in layers of rock called aquifers.
          query: Layers of rock that store water underground are called what?
          answer: aquifers
        - passage: Unlike a solid, a liquid takes the shape of its container, because its particles can slide past each other.
          query: A liquid takes the shape of its container because its particles can do what?
          answer: slide past each other
  - name: strong
    model: large
