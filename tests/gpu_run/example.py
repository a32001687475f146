"""Runs the README's example as it is, offline, and holds the whole process to its budget.

A folder under the pretrained model's name has random weights of the same shapes, so memory and time
are the real ones, and the loss is not.
"""

import argparse
import runpy
import sys
import tempfile
from contextlib import chdir

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from planner.core.units import format_bytes
from tests.support.corpus import ROOT

NAME, BUDGET = "distilbert/distilgpt2", 2 * 2**30


def save_random_model(layers):
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers)).save_pretrained(NAME)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(NAME)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_run.example", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="one layer and three steps")
    tiny = parser.parse_args().tiny
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        save_random_model(1 if tiny else 6)
        sys.argv[1:] = ["3"] * tiny
        runpy.run_path(str(ROOT / "docs/examples/fine_tune.py"), run_name="__main__")
    peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(
        f"the process allocated at most {format_bytes(peak)}, and reserved {format_bytes(reserved)}"
    )
    if not 0 < peak <= BUDGET:
        sys.exit(f"the example must use the device, and at most {BUDGET} bytes of it, not {peak}")


if __name__ == "__main__":
    main()
