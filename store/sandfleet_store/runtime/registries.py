"""The settings for package registries besides the built-in ones, and for more names of those."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, model_validator

from sandfleet.errors import InvalidRequest
from sandfleet.models.spec.network import BUILT_IN_REGISTRIES, Registry
from sandfleet.models.spec.validation import suggest

_WORD = r"[\w.+~@!-]"
_PLACEHOLDERS = {
    "{name}": rf"(?P<name>{_WORD}{{1,200}})",
    "{name/}": rf"(?P<name>{_WORD}{{1,200}}(?:/{_WORD}{{1,200}}){{0,15}}?)",
    "{version}": rf"(?P<version>{_WORD}{{1,100}})",
    "**": rf"{_WORD}{{1,20}}(?:/{_WORD}{{1,20}}){{0,7}}",
    "*": rf"{_WORD}{{1,20}}",
}
_ADDRESS = r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?(?::[1-9][0-9]{0,3}|:[1-5][0-9]{4})?(?:/[\w.+~@-]*)*"


def path_pattern(template: str) -> re.Pattern[str]:
    """A placeholder that comes again must have the same text again."""
    pattern = ""
    for piece in re.split(r"(\{[^{}]*\}|\*\*?)", template.lstrip("/")):
        if piece.startswith("{") and f"(?P<{(group := piece.strip('{/}'))}>" in pattern:
            pattern += f"(?P={group})"
        elif piece in _PLACEHOLDERS or not re.search("[{}]", piece):
            pattern += _PLACEHOLDERS.get(piece) or re.escape(piece)
        else:
            raise ValueError(
                f"{template!r} has {piece!r}, but a path may have only {', '.join(_PLACEHOLDERS)}"
            )
    return re.compile(pattern, re.ASCII)


def _template(text: str) -> str:
    path_pattern(text)
    return text


def _url(text: str) -> str:
    if not re.fullmatch(f"https?://{_ADDRESS}", text):
        raise ValueError("`url` is not like http[s]://HOST[:PORT][/PATH]; a login goes in `upstream`")
    return text.rstrip("/") + "/"


def _address(text: str) -> str:
    if not re.fullmatch(f"(?:https?://)?{_ADDRESS}", text):
        raise ValueError("an entry is not like HOST[:PORT][/PATH]")
    return text


def _built_in(name: str) -> str:
    if name not in BUILT_IN_REGISTRIES:
        raise ValueError(f"{name!r} is not one of {', '.join(BUILT_IN_REGISTRIES)}")
    return name


def _added(name: str) -> str:
    if name in BUILT_IN_REGISTRIES:
        raise ValueError(f"{name} is built in; see {name}_url and package_hosts")
    return name


_Templates = tuple[Annotated[str, AfterValidator(_template)], ...]


class RegistrySite(BaseModel):
    """One address of an added registry. Only the paths that it lists are served."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    url: Annotated[str, AfterValidator(_url)]  # as guests call it
    upstream: SecretStr | None = None  # where the worker fetches from, if not there
    indexes: _Templates = ()  # these may change
    files: _Templates = ()  # these never do
    images: bool = False  # it is a container registry, whose paths are known

    @model_validator(mode="after")
    def _has_paths(self) -> Self:
        if not (self.images or self.indexes or self.files):
            raise ValueError(f"{self.url} needs `indexes` or `files`, or else `images`")
        if self.images and (self.indexes or self.files or self.url.count("/") > 3):
            raise ValueError(f"{self.url} has `images`, and so takes no path, `indexes` or `files`")
        return self


def _distinct(sites: list[RegistrySite]) -> list[RegistrySite]:
    if len({site.url for site in sites}) < len(sites):
        raise ValueError("two entries of a registry have the same `url`")
    if len(sites) > 1 and any(site.images for site in sites):  # rules and records name no host
        raise ValueError("each `url` with `images` needs a registry name of its own")
    return sites


AddedRegistries = dict[
    Annotated[Registry, AfterValidator(_added)],
    Annotated[list[RegistrySite], Field(min_length=1), AfterValidator(_distinct)],
]
PackageHosts = dict[Annotated[str, AfterValidator(_built_in)], list[Annotated[str, AfterValidator(_address)]]]


def serves_images(added: AddedRegistries, registry: str) -> bool:
    return any(site.images for site in added.get(registry, ()))


def registry_names(added: Mapping[str, object]) -> list[str]:
    return [*BUILT_IN_REGISTRIES, *added]


def check_registries(names: Iterable[str], added: Mapping[str, object]) -> None:
    known = registry_names(added)
    for name in names:
        if name not in known:
            raise InvalidRequest(
                f"this fleet has no registry {name!r}; {suggest(name, known)}. "
                "An operator can add one in the setting `registries`"
            )
