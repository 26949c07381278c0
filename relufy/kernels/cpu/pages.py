"""Huge pages for the weights. Scattered rows cause TLB misses on small pages, which are costly in a virtual machine."""

import ctypes
import mmap
import sys
from collections.abc import Iterable

import torch

# Linux's madvise flags, for pages that are not resident yet and for those that are.
MADV_HUGEPAGE, MADV_COLLAPSE = 14, 25


def prefer_huge_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Request huge pages. If the OS kernel or the file system declines, the pages stay small."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for pages in page_runs((tensor.data_ptr(), tensor.nbytes) for tensor in tensors):
        for advice in (MADV_HUGEPAGE, MADV_COLLAPSE):
            madvise(pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE, advice)


def page_runs(spans: Iterable[tuple[int, int]]) -> list[range]:
    """Return the page ranges that cover each (address, bytes), merged because one matrix may not fill a huge page."""
    runs: list[range] = []
    for address, size in sorted(spans):
        start, stop = address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE)
        if runs and start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(stop, runs[-1].stop))
        else:
            runs.append(range(start, stop))
    return runs
