"""The kernel that advances recurrent states where they lie, against plain torch on gathered copies."""

import pytest
import torch

from optimum_gen.layers.scan import Terms, scan
from support.native import native_kernels  # noqa: F401

HEADS = 3
# A text that moves on in place; its two siblings; one that moves to a row which the next leaves; two that swap.
READS, WRITES = torch.tensor([0, 0, 0, 3, 4, 5, 6]), torch.tensor([0, 1, 2, 4, 7, 6, 5])


def random_step(key_size, value_size):
    count = len(READS) * HEADS
    vectors = [torch.randn(count, 1, size) / size**0.5 for size in (key_size, key_size, value_size)]
    return torch.randn(9, HEADS * key_size * value_size), Terms(
        *vectors, torch.rand(count, 1, 1), -torch.rand(count, 1, 1)
    )


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize(("key_size", "value_size"), [(5, 7), (16, 64), (3, 37)])
def test_every_row_is_read_before_any_is_written(kernels, key_size, value_size, corrects):
    states, terms = random_step(key_size, value_size)
    outputs, after = scan(terms, states[READS].view(-1, key_size, value_size), corrects)
    expected = states.index_copy(0, WRITES, after.view(len(READS), -1))
    torch.testing.assert_close(kernels.advance_states(states, READS, WRITES, terms, corrects), outputs)
    torch.testing.assert_close(states, expected)


def test_rows_and_sizes_outside_the_buffer_are_refused(kernels):
    states, terms = random_step(5, 7)
    for reads, writes in ((READS + 3, WRITES), (READS, WRITES - 1)):
        with pytest.raises(IndexError, match="advance_states"):
            kernels.advance_states(states, reads, writes, terms, True)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.advance_states(states[:, 1:].contiguous(), READS, WRITES, terms, True)
