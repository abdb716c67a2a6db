"""Gives a tensor's memory back to the system while the tensor, and every graph that holds its address, lives on."""

import ctypes
import mmap

from torch import Tensor


def discard(tensor: Tensor) -> None:
    """Free the whole pages within a contiguous tensor. They read as zeros, and take memory again once written."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop:
        # This fails only on memory that the process has locked, which then stays as it is.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
