"""Whether this server speaks E2B's protocol: a setting, or on the embedded fleet a file in its home."""

from sandfleet.errors import Conflict
from sandfleet.models.http.e2b import E2bStatus
from sandfleet_store.runtime.settings import Settings

from .visitors.loopback import LoopbackPort


class E2bSwitch:
    def __init__(self, settings: Settings, loopback: LoopbackPort | None) -> None:
        self._loopback, self._marker = loopback, settings.e2b_marker
        self.is_on = self._marker.exists() if loopback else settings.e2b

    def status(self) -> E2bStatus:
        url = f"http://127.0.0.1:{self._loopback.open()}" if self._loopback and self.is_on else None
        return E2bStatus(enabled=self.is_on, url=url)

    def turn(self, *, on: bool) -> None:
        if not self._loopback:
            raise Conflict("on this fleet, the servers' setting `e2b` turns the E2B front on and off")
        if on:
            self._marker.touch()
        else:
            self._marker.unlink(missing_ok=True)
        self.is_on = on
