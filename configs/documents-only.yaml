# Answers from your documents or not at all: an NLI model checks that the passages say what the answer says.
version: 2
models:
  small: {hf: HuggingFaceTB/SmolLM3-3B, revision: fcdab600285a1a9288ed2b08a38e2499bb9cca79, quantize: auto, parameters: 3.075B}
retrievers:
  # The documents come from --docs PATH. To keep an index, run `kenroute index` and add `index: ./my.index`.
  docs: {top_k: 3, read_tokens: 512}
generation:
  system: You are a helpful assistant. Do what is asked, with no preamble, and keep it concise.
  with_passages: "{passages}\n\nAnswer from the passages above, in whole sentences.\n\nQuestion: {query}"
  max_tokens: 1024
routes:
  - name: grounded
    model: small
    retriever: docs
    when: {coverage: {at_least: 0}}  # unrelated questions are declined before an answer is paid for
    verify: {passage_support: {at_least: 0.5}}  # downloads two small models (0.5 GB) on first use
abstain: {message: "I could not find that in the documents."}
