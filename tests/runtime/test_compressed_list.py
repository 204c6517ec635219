"""Test that a CompressedList reads like a list, in a fraction of its memory."""

import pickle
import random

import pytest

from streamconceal.runtime.compressed_list import PAGE_SIZE, CompressedList


@pytest.mark.parametrize("seed", range(5))
def test_random_appends_and_compressions_match_a_list(seed):
    rng, expected, actual = random.Random(seed), [], CompressedList()
    for index in range(3 * PAGE_SIZE):
        expected.append(index)
        actual.append(index)
        if rng.random() < 0.003:
            actual.compress()
        start, stop = (rng.randrange(-len(expected), len(expected)) for _ in range(2))
        assert (len(actual), actual[start]) == (len(expected), expected[start])
    assert actual[start:stop] == expected[start:stop]
    assert list(pickle.loads(pickle.dumps(actual))) == expected
    with pytest.raises(IndexError):
        actual[len(expected)]


def test_recent_items_can_be_modified():
    items, records = CompressedList(), [[] for _ in range(5 * PAGE_SIZE)]
    for index, record in enumerate(records):
        items.append(record)
        records[max(index - PAGE_SIZE + 1, 0)].append(index)
    assert list(items) == records
