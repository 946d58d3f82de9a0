# For recording the signals of the Internal Confidence and GLU papers on their own models. It needs a GPU, and has not
# been run by us. It has no conditions, so it always answers. docs/research/papers.md has the recipe.
version: 2
models:
  # Internal Confidence: Qwen/Qwen2.5-14B-Instruct, meta-llama/Llama-3.1-8B-Instruct, microsoft/Phi-3-mini-4k-instruct.
  # GLU: Qwen/Qwen2.5-7B-Instruct, google/gemma-3-12b-it, QCRI/Fanar-1-9B-Instruct.
  model: {hf: Qwen/Qwen2.5-7B-Instruct, device: auto, dtype: auto}
gate: {model: model, layout: paper}
signals:
  internal_confidence: {positions: 6, centre: {position: -1, layer: -1}, locality: 1.0, lens: raw}  # Phi-3: 3 positions
  glu: {top_k: 10, worst_tokens: 10}
  logtoku: {top_k: 10, worst_tokens: 10}
  rauq: {alpha: 0.2}
generation: {max_tokens: 512, temperature: 0}
routes:
  - name: direct
    model: model
