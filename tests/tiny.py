"""Tiny random models with a byte-level tokenizer, made on the spot."""

import functools

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END_OF_TEXT, IM_START, IM_END = 0, 1, 2
MERGES = [("h", "e"), ("he", "l"), ("l", "o"), ("hel", "lo")]
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8}
MAMBA = {**MAMBA_2, "mamba_d_ssm": 128, "mamba_chunk_size": 8}
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "head_dim": 16}
SHARED_KEYS = {"layer_types": WINDOW["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "phi3": ("phi3", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "ministral3": ("ministral3", {"head_dim": 16}),
    "sliding": ("mistral", {"sliding_window": 6}),
    "gemma2": ("gemma2", {**WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", WINDOW),
    "gemma4": ("gemma4_text", {**WINDOW, **SHARED_KEYS, "global_head_dim": 32, "vocab_size_per_layer_input": 263}),
    "gpt_oss": ("gpt_oss", {**WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "phimoe": ("phimoe", {"sliding_window": 6, "num_local_experts": 2}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "granite_hybrid": ("granitemoehybrid", {**MAMBA_2, "layer_types": ["mamba", "attention"], "num_local_experts": 0}),
    "hybrid": ("qwen3_5_text", HYBRID),
    "hybrid_moe": ("qwen3_5_moe_text", {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 16}),
    "moe": ("qwen3_moe", {"head_dim": 16, **EXPERTS}),
    "mamba": ("mamba", {"state_size": 8}),
    "falcon_h1": ("falcon_h1", {**MAMBA, "head_dim": 16, "lm_head_multiplier": 0.5}),
    "granite": ("granitemoehybrid", {"layer_types": ["attention"] * 2, "num_local_experts": 0, "logits_scaling": 4}),
    "llama4": ("llama4_text", {"head_dim": 16, "moe_layers": [], "intermediate_size_mlp": 64}),
    "diffllama": ("diffllama", {}),
    "laguna": ("laguna", {"head_dim": 16, **EXPERTS, "shared_expert_intermediate_size": 16}),
    "rwkv": ("rwkv", {}),
}


def tokenizer(template=CHATML):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = special + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(merge) for merge in MERGES]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


@functools.cache
def make_model(root, architecture="llama", **changes):
    """Save a 2-layer model under `root` and give its folder. `changes` go into its configuration."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    words = tokenizer()
    model_type, particulars = ARCHITECTURES[architecture]
    shape = {
        "vocab_size": len(words),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": IM_END,
        "pad_token_id": IM_END,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | particulars | changes))
    model.bfloat16().float()  # Published weights have no more bits than that.
    folder = root / "-".join([architecture, *(f"{key}{value}" for key, value in changes.items())])
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
