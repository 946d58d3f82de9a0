"""Converts a checkpoint with a byte-level BPE tokenizer to a GGUF file, for the families that the tests use."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

ARCHITECTURES = {"phi": "phi2"}  # where llama.cpp's name is not transformers'


def convert(folder, out, kind="F32", pre="gpt-2", split=0, edit=lambda writer: None):
    """`kind` is the matrices' type, `split` the tensors in each shard, and `edit` may change the header."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(out, architecture, split_max_tensors=split)
    tensors = {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}
    _add_shape(writer, config, tensors)
    _add_tokenizer(writer, folder, config, pre)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    for name, values in tensors.items():
        values = _rearranged(name, values, config)
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 and "conv.conv" not in name else "F32"]
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), gguf.quantize(values, stored), raw_dtype=stored)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(out))[0]


def _add_shape(writer, config, tensors):
    heads = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    shared = config.get("num_key_value_heads") or heads
    rope = config.get("rope_parameters") or config
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(
        next(len(v) for k, v in tensors.items() if any(map(k.__contains__, ("up_proj", "fc1", "w1"))))
    )
    writer.add_head_count(heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    if config["model_type"] == "lfm2":
        shared = [0 if kind == "conv" else shared for kind in config["layer_types"]]
    writer.add_head_count_kv(shared)
    optional = {
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "norm_eps": writer.add_layer_norm_rms_eps,
        "layer_norm_eps": writer.add_layer_norm_eps,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "logits_scaling": writer.add_logit_scale,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "conv_L_cache": writer.add_shortconv_l_cache,
    }
    for key, add in optional.items():
        if config.get(key):
            add(config[key])


def _add_tokenizer(writer, folder, config, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    controls = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if (folder / "chat_template.jinja").exists():
        writer.add_chat_template((folder / "chat_template.jinja").read_text(encoding="utf-8"))
    else:
        writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def _rearranged(name, values, config):
    family = config["model_type"]
    if family in ("llama", "granite") and name.endswith(("q_proj.weight", "k_proj.weight")):
        # llama.cpp rotates neighbouring pairs for these, and transformers the two halves of a head.
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    if family == "gemma2" and name.endswith("norm.weight"):
        return values + 1
    return np.squeeze(values, 1) if "conv.conv" in name else values
