"""Tiny random chat models of several families, saved as ordinary checkpoints."""

from pathlib import Path

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Gemma 2's: no system role, and turns must alternate.
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate, and there is no system role') }}{% endif %}{% endfor %}" + CHATML
)
_TEXT = (
    "Yes\nNo\nTrue\nFalse\nWhat is the capital of France? Who wrote the answer to the question? user assistant system"
)
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2}
FAMILIES = {
    "llama": ("llama", _GROUPED),
    "qwen": ("qwen3", {**_GROUPED, "head_dim": 8}),
    "gemma": (
        "gemma2",
        {**_GROUPED, "head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    ),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 3, "n_head": 4}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 8}),
    "phi": ("phi", _SHAPE),  # its head has a bias
    "granite": ("granite", {**_GROUPED, "logits_scaling": 4.0}),
    "experts": ("mixtral", _GROUPED),
    "longrope": ("phi3", _GROUPED),
    "hybrid": ("lfm2", {**_GROUPED, "layer_types": ["conv", "full_attention", "conv"]}),  # cannot branch
    "projected": ("opt", {**_SHAPE, "ffn_dim": 64, "word_embed_proj_dim": 16}),  # has no lens
}


def tiny_model(folder: Path, family: str = "llama", context: int = 2048, **config) -> Path:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([_TEXT], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|im_start|>", eos_token="<|im_end|>")
    tokenizer.chat_template = STRICT if family == "gemma" else CHATML

    kind, shape = FAMILIES[family]
    common = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    # Large weights, so that positions, masks and windows visibly change the output.
    common |= {"initializer_range": 0.25, "max_position_embeddings": context}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **(common | shape | config)))
    path = Path(folder) / family
    model.to(torch.bfloat16).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path
