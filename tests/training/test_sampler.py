from collections import Counter

import pytest
import torch

from eexit.training.data import StepSampler


def epoch(lengths, rank=0, world=1, number=0):
    sampler = StepSampler(lengths, batch_size=2, seed=0, rank=rank, processes=world)
    sampler.set_epoch(number)
    shares = list(sampler)
    assert len(shares) == len(sampler)
    return shares


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("n", [1, 2, 5, 7, 211])
def test_every_row_counts_once_and_each_step_is_a_mean(world, n):
    ranks = [epoch(torch.arange(n) % 5, rank, world) for rank in range(world)]
    counted = Counter(row for shares in ranks for share in shares if share.weight for row in share.rows)
    assert counted == Counter(range(n))
    for step in zip(*ranks, strict=True):
        assert all(share.rows for share in step)
        assert sum(len(share.rows) * share.weight for share in step) / world == pytest.approx(1)


def test_the_order_follows_the_epoch():
    first, again, second = (epoch(torch.ones(40), number=number) for number in (0, 0, 1))
    assert first == again != second
