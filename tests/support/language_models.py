"""Small `transformers` models with random weights."""

import torch
import transformers

FAMILIES = {
    "gpt2": {"n_positions": 256, "attn_pdrop": 0.1},
    "llama": {"intermediate_size": 128},
    "gemma2": {"intermediate_size": 128, "head_dim": 16, "num_key_value_heads": 1},
    "mixtral": {"intermediate_size": 64, "num_local_experts": 4, "num_key_value_heads": 1},
}


def decoder(kind="llama", layers=2, words=512, width=32, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "use_cache": False}
    settings = sizes | special | FAMILIES[kind] | settings
    config = transformers.AutoConfig.for_model(kind, vocab_size=words, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def with_lora(model, **settings):
    import peft

    settings = {"target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def texts(count, length, words=512, seed=0):
    return torch.randint(2, words, (count, length), generator=torch.Generator().manual_seed(seed))
