"""Small configs for `planner fit`, and single trials of them."""

import json
from contextlib import contextmanager
from pathlib import Path

from planner.core.cards import CARDS
from planner.diagnosis.fit.configs import read_architecture
from planner.diagnosis.fit.setups import Machine, Setup
from planner.diagnosis.fit.trials import Trials
from planner.recording.pytorch.fake.running import on_fake_gpu

SMALL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "vocab_size": 4096,
}
WEIGHTS = 2 * 4096 * 1024 + 2 * (4 * 1024**2 + 3 * 4096 * 1024 + 2 * 1024) + 1024


def saved(**fields):
    Path("config.json").write_text(json.dumps(SMALL | fields))
    return "config.json"


@contextmanager
def trials_of(config, task=None, card="h100", room=2**40):
    machine = Machine(CARDS[card], room, 0, CARDS[card].link_bytes_per_second)
    with on_fake_gpu(machine.card, print, unknown_masks_keep_all=True):
        yield Trials(read_architecture(config, task), machine)


def sizing(config, card="h100", **setup):
    """Without the searches for a batch and for remedies."""
    with trials_of(config, card=card) as trials:
        return trials.size(Setup(**{"batch": 1, "length": 64} | setup))
