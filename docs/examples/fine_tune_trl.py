"""Fine-tunes DistilGPT-2 with TRL, LoRA and evaluation in 768 MiB: fine_tune_trl.py [STEPS]."""

import sys
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import planner

name = "distilbert/distilgpt2"
data = Dataset.from_dict({"text": list(topics.values())}).train_test_split(8, seed=0)

model = AutoModelForCausalLM.from_pretrained(name)
model = planner.compile(model, budget="768MiB", optimizer=torch.optim.AdamW)

steps = int(sys.argv[1]) if sys.argv[1:] else 50
settings = SFTConfig(
    "fine-tuned",
    max_length=512,
    gradient_checkpointing=False,
    max_steps=steps,
    eval_strategy="steps",
    eval_steps=2,
)
SFTTrainer(
    model,
    settings,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=AutoTokenizer.from_pretrained(name),
    peft_config=LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
).train()
print(f"planned peak {model.peak_bytes / 2**30:.2f} GiB")
