"""What an image says about the commands that run in it."""

from pydantic import BaseModel, ConfigDict


class ImageRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Healthcheck(ImageRecord):
    """Times are in seconds, and 0 stands for Docker's default."""

    test: tuple[str, ...] = ()  # NONE, CMD with arguments, or CMD-SHELL with a line
    interval: float = 0
    timeout: float = 0
    start_period: float = 0
    start_interval: float = 0
    retries: int = 0


class ImageConfig(ImageRecord):
    """Empty means that the image does not say."""

    env: dict[str, str] = {}
    workdir: str = ""
    user: str = ""  # NAME or UID, perhaps with :GROUP or :GID
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    ports: tuple[str, ...] = ()  # such as 80/tcp
    shell: tuple[str, ...] = ()
    onbuild: tuple[str, ...] = ()  # instructions that a build on this image runs first
    volumes: tuple[str, ...] = ()
    stop_signal: str = ""
    healthcheck: Healthcheck | None = None
    author: str = ""
