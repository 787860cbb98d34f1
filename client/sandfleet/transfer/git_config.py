"""Take the credentials out of a repository's settings, where CI runners and `git clone` leave them."""

import re
from pathlib import Path

# A setting with its continued lines, or a section's head, which a setting may follow on the same line.
_PIECE = re.compile(rb'[ \t]*\[(?:"(?:\\.|[^"\\\n])*"|[^\]"\n])*\]|(?:\\\r?\n|\\.|[^\n])*\n?')
_SECTION = re.compile(rb"\s*\[\s*([\w-]+)")
_SECRET_KEY = re.compile(
    rb"\s*[\w-]*(extraheader|proxy|pass|password|token|secret|apikey|api-key)\s*=", re.IGNORECASE
)
# Over HTTP a token may stand alone, as the user's name. Over SSH that name is no secret, and is needed.
_LOGIN = re.compile(rb"(?i)(?<=://)[^/\s\"@]*:[^/\s\"]*@|(?:(?<=http://)|(?<=https://))[^/\s\"]*@")


def is_config(path: Path) -> bool:
    """Also those of submodules, of worktrees and of bare repositories."""
    return path.name in ("config", "config.worktree") and (path.parent / "HEAD").is_file()


def without_credentials(config: bytes) -> bytes:
    kept, section = [], b""
    for piece in _PIECE.findall(config):
        if head := _SECTION.match(piece):
            section = head[1].lower()
        elif _SECRET_KEY.match(piece) or (section == b"credential" and piece.strip()):
            piece = b"\n"
        kept.append(_LOGIN.sub(b"", piece))
    return b"".join(kept)
