"""Trains GPT-2 on random tokens. As it stands, it runs out of memory on a 12 GB card."""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--advice", type=Path, help="what `planner advise --json` printed")
advice = parser.parse_args().advice

model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda().train()
for name in json.loads(advice.read_text())["modules"] if advice else []:
    module = model.get_submodule(name)
    module.forward = partial(checkpoint, module.forward, use_reentrant=False)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for _ in range(1000):
    tokens = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
