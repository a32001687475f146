"""An ordinary training script for Llama 2 7B. It needs some 90 GiB, unless recorded with --fake:

planner record traces/llama_7b.py -o llama.json --fake --skip 1 --steps 1
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(max_position_embeddings=4096, use_cache=False)  # the defaults are 7B's
model = LlamaForCausalLM(config).to("cuda", torch.bfloat16).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

for step in range(1000):
    tokens = torch.randint(config.vocab_size, (2, 4096), device="cuda")
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
