"""Damaged copies of a JSON document, for fuzzing readers."""

import json
from random import Random

_ODD = [None, True, -1, 0, 1, 2, 7, 2**59, 2**63, 10**30, 1.5, 1e300, "", "x", "cpu", "12", [], {}]
_ODD += [[[]], [1, 2, 3, 4, 5, "cpu"], [[1, 2, 0, 4, 4, "cuda:0"]], "Tensor(float)", "aten::add_"]


def _slots(value):
    for key in value.keys() if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _slots(value[key])


def mutations(document, count, seed=0):
    """Each has a few values replaced, dropped or copied from elsewhere, or its text damaged."""
    random, text = Random(seed), json.dumps(document)
    for _ in range(count):
        copy = json.loads(text)
        slots = list(_slots(copy))
        values = [holder[key] for holder, key in slots]
        for holder, key in random.sample(slots, random.randint(1, 4)):
            if isinstance(holder, dict) and random.random() < 0.15:
                holder.pop(key)
            else:
                alike = [value for value in values if type(value) is type(holder[key])]
                holder[key] = json.loads(json.dumps(random.choice(random.choice([_ODD, alike]))))
        data = json.dumps(copy).encode()
        if random.random() < 0.1:
            at = random.randrange(len(data))
            data = data[:at] + random.choice([b"", random.randbytes(1) + data[at + 1 :]])
        yield data
