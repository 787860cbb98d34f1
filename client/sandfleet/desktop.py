"""The screen, mouse and keyboard of a sandbox on the `desktop` template, or on one with the same tools."""

from .errors import InvalidRequest, SandfleetError, Undelivered
from .sandbox_core import SandboxCore

_BUTTONS = {"left": 1, "middle": 2, "right": 3, "wheel-up": 4, "wheel-down": 5}
_TIMEOUT = 600


async def _run(core: SandboxCore, argv: list[str], stdin: str | None = None) -> bytes:
    end = await core.exec({"command": argv, "stdin": stdin, "timeout": _TIMEOUT}, None)
    said = end.stderr.decode(errors="replace").strip()[:500]
    if end.exit_code == 127:
        raise InvalidRequest(f"this sandbox has no desktop ({said}); use the template `desktop`")
    if "No such key name" in said:  # xdotool exits with 0 all the same
        raise InvalidRequest(said)
    if end.exit_code or end.timed_out:
        raise SandfleetError(f"{argv[0]} failed in the sandbox: {said or end.reason}")
    if end.truncated:
        raise Undelivered(f"part of what {argv[0]} wrote in the sandbox was dropped; try again")
    return end.stdout


async def screenshot(core: SandboxCore) -> bytes:
    return await _run(core, ["scrot", "--pointer", "-"])


async def click(core: SandboxCore, x: int, y: int, button: str, count: int) -> None:
    if button not in _BUTTONS:
        raise InvalidRequest(f"button: must be one of {', '.join(_BUTTONS)}")
    if not all(isinstance(number, int) for number in (x, y, count)) or min(x, y, count - 1) < 0:
        raise InvalidRequest("x and y are whole pixels from the top left, and count is 1 or more")
    await _run(core, f"xdotool mousemove {x} {y} click --repeat {count} {_BUTTONS[button]}".split())


async def type_text(core: SandboxCore, text: str) -> None:
    await _run(core, ["xdotool", "type", "--file", "-"], text.replace("\r\n", "\n").replace("\n", "\r"))


async def press(core: SandboxCore, keys: str) -> None:
    if len(keys.split()) != 1:
        raise InvalidRequest("keys: give one combination, such as Return or ctrl+l")
    await _run(core, ["xdotool", "key", "--", keys])
