"""Gives freed memory back to the system."""

import asyncio
import ctypes

_EVERY = 5.0


async def trim_heap() -> None:
    """glibc keeps what each thread once needed, which after some freezes is hundreds of MiB."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await asyncio.sleep(_EVERY)
        await asyncio.to_thread(trim, 0)
