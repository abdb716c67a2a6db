"""The kernel that advances recurrent states where they lie, against plain torch on gathered copies."""

import pytest
import torch
from torch.nn import functional as F

from optimum_gen.layers.scan import Terms, scan
from support.native import native_kernels  # noqa: F401

GROUPS, HEADS = 2, 4
# A text that moves on in place; its two siblings; one that moves to a row which the next leaves; two that swap.
READS, WRITES = torch.tensor([0, 0, 0, 3, 4, 5, 6]), torch.tensor([0, 1, 2, 4, 7, 6, 5])


def random_step(key_size, value_size, width=1):
    sizes = ((GROUPS, key_size), (GROUPS, key_size), (HEADS, value_size))
    vectors = [torch.randn(len(READS), width, *size) / size[1] ** 0.5 for size in sizes]
    rates, decays = torch.rand(2, len(READS), width, HEADS, 1)
    return torch.randn(9, HEADS * key_size * value_size), [*vectors, rates, -decays]


def by_head(term):
    return term.repeat_interleave(HEADS // term.shape[2], dim=2).transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize(("key_size", "value_size", "width"), [(5, 7, 1), (16, 64, 1), (3, 37, 70), (8, 83, 5)])
def test_every_row_is_read_before_any_is_written(kernels, key_size, value_size, width, corrects):
    states, terms = random_step(key_size, value_size, width)
    outputs, after = scan(Terms(*map(by_head, terms)), states[READS].view(-1, key_size, value_size), corrects)
    expected = states.index_copy(0, WRITES, after.view(len(READS), -1))
    torch.testing.assert_close(by_head(kernels.advance_states(states, READS, WRITES, terms, corrects)), outputs)
    torch.testing.assert_close(states, expected)


def test_no_bit_depends_on_how_a_prompt_is_cut(kernels):
    whole, terms = random_step(8, 83, width=9)
    cut, rows = whole.clone(), torch.arange(len(READS))
    outputs = kernels.advance_states(whole, rows, rows, terms, True)
    chunks = zip(*(term.split((1, 5, 3), dim=1) for term in terms), strict=True)
    assert torch.equal(torch.cat([kernels.advance_states(cut, rows, rows, each, True) for each in chunks], 1), outputs)
    assert torch.equal(cut, whole)


@pytest.mark.parametrize(("channels", "taps", "width"), [(5, 1, 1), (300, 4, 1), (37, 3, 20)])
def test_the_convolution_is_torchs(kernels, channels, taps, width):
    window, weight = torch.randn(3, taps - 1 + width, channels), torch.randn(channels, taps)
    for bias in (None, torch.randn(channels)):
        expected = F.silu(F.conv1d(window.mT, weight[:, None], bias, groups=channels)).mT
        torch.testing.assert_close(kernels.convolve(window, weight, bias), expected)


def test_rows_and_sizes_outside_the_buffer_are_refused(kernels):
    states, terms = random_step(5, 7)
    for reads, writes in ((READS + 3, WRITES), (READS, WRITES - 1)):
        with pytest.raises(IndexError, match="advance_states"):
            kernels.advance_states(states, reads, writes, terms, True)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.advance_states(states[:, 1:].contiguous(), READS, WRITES, terms, True)
