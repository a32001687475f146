"""Fine-tunes DistilGPT-2 on Python's own help texts, inside 2 GiB: fine_tune.py [STEPS]."""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import planner

name = "distilbert/distilgpt2"
tokens = AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False).input_ids
texts = torch.tensor(tokens).unfold(0, 256, 256)
data = [{"input_ids": text, "labels": text} for text in texts]

model = AutoModelForCausalLM.from_pretrained(name)
model = planner.compile(model, budget="2GiB", optimizer=torch.optim.AdamW)

steps = int(sys.argv[1]) if sys.argv[1:] else 50
settings = TrainingArguments("fine-tuned", per_device_train_batch_size=8, max_steps=steps)
Trainer(model, settings, train_dataset=data).train()
print(f"planned peak {model.peak_bytes / 2**30:.2f} GiB")
print(f"estimated overhead {model.overhead:.1%}")
