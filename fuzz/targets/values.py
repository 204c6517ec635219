"""Mutation of one value in a JSON or msgpack document, which byte-level mutation rarely achieves."""

import random
from typing import Any

_EDGE_NUMBERS = (
    0,
    1,
    -1,
    2,
    3,
    16,
    2**31,
    2**33,
    2**63 - 1,
    2**63,
    2**64 - 1,
    2**64,
    10**400,
    0.5,
    1e308,
    1e-308,
)
_EDGE_VALUES = (
    *_EDGE_NUMBERS,
    float("nan"),
    float("inf"),
    None,
    True,
    False,
    "",
    "\n",
    "é" * 499,
    [],
    [[]],
    {},
    {"": 0},
)


def mutate_value(value: Any, rng: random.Random) -> Any:
    if not value or not isinstance(value, list | dict) or rng.random() < 0.05:
        return rng.choice(_EDGE_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (choice := rng.random()) < 0.1:
        del value[key]
    elif choice < 0.25 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = mutate_value(value[key], rng)
    return value
