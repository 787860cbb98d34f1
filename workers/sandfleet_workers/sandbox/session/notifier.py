"""Wait for a condition on state that changes in synchronous steps."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


class ChangeNotifier:
    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, ready: Callable[[], object], seconds: float | None = None) -> bool:
        """Return whether the condition holds, which it may not once `seconds` have passed."""
        if not ready():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not ready():
                        await self._event.wait()
        return bool(ready())
