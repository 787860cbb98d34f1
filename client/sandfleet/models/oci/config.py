"""What an image says about the commands that run in it."""

from pydantic import BaseModel, ConfigDict


class ImageRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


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
    onbuild: tuple[str, ...] = ()  # kept only so that a build on this image can be refused
