# Answers from your documents or not at all: an NLI model checks that the passage says what the answer says.
version: 1
models:
  small: {hf: HuggingFaceTB/SmolLM2-360M-Instruct, revision: a10cc1512eabd3dde888204e902eca88bddb4951}
retrievers:
  # The documents come from --docs PATH. To keep an index, run `kenroute index` and add `index: ./my.index`.
  docs: {top_k: 1}
generation:
  # A whole sentence is a claim that can be checked. The thresholds were fitted on XQuAD under this prompt.
  system: Answer the question in one sentence.
  examples:
    - passage: Japan is an island country in East Asia. Its capital and largest city is Tokyo.
      query: What is the capital of Japan?
      answer: The capital of Japan is Tokyo.
  max_tokens: 40
routes:
  - name: grounded
    model: small
    retriever: docs
    when: {retrieval_score: {at_least: 0}}  # raise it to decline unrelated questions before paying for an answer
    verify: {passage_support: {at_least: 0.75}}  # downloads an NLI model (0.3 GB) on first use
abstain: {message: "I could not find that in the documents."}
