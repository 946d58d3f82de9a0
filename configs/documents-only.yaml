# Answers from your documents or not at all: an NLI model checks that the passages say what the answer says.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
retrievers:
  # The documents come from --docs PATH. To keep an index, run `kenroute index` and add `index: ./my.index`.
  docs: {top_k: 3, read_tokens: 512}
generation:
  # A whole sentence is a claim that can be checked.
  system: Answer the question in one sentence.
  examples:
    - passage: "[atlas.pdf, page 12] Japan: Japan is an island country in East Asia. Its capital and largest city is Tokyo."
      query: What is the capital of Japan?
      answer: The capital of Japan is Tokyo.
  max_tokens: 48
routes:
  - name: grounded
    model: small
    retriever: docs
    when: {coverage: {at_least: 0}}  # unrelated questions are declined before an answer is paid for
    verify: {passage_support: {at_least: 0.5}}  # downloads two small models (0.5 GB) on first use
abstain: {message: "I could not find that in the documents."}
