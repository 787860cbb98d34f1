"""What a tenant's rules say about a package."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sandfleet.models.spec.network import PackagePattern, PackageRules

from .errors import PackageDenied


def normalise(registry: str, name: str) -> str:
    return canonicalize_name(name) if registry == "pypi" else name.lower()


@lru_cache(maxsize=32768)
def _pattern(text: str) -> PackagePattern:
    registry, name, version = PackagePattern.parse(text)
    return PackagePattern(registry, normalise(registry, name), version)


def _matches(registry: str, version: str, pattern: str) -> bool:
    if fnmatchcase(version, pattern):
        return True
    if registry != "pypi":
        return False
    # One release has many spellings, and `1.0` stands for `1.0.0` and for `1.0+cpu`, as it does in pip.
    try:
        found = Version(version)
        if "*" in pattern:
            return any(fnmatchcase(text, pattern) for text in (str(found), f"{found}.0"))
        return Version(pattern) in (found, Version(found.public))
    except InvalidVersion:
        return False


@dataclass(frozen=True)
class VersionRules:
    """The patterns of versions that the rules hold for one name."""

    registry: str
    name: str
    allow: tuple[str, ...]
    deny: tuple[str, ...]
    pin: tuple[str, ...]

    @classmethod
    def of(cls, rules: PackageRules, registry: str, name: str) -> "VersionRules":
        normal = normalise(registry, name)

        def versions(texts: list[str]) -> tuple[str, ...]:
            return tuple(
                each.version or "*"
                for each in map(_pattern, texts)
                if each.registry == registry
                and (fnmatchcase(normal, each.name) if "*" in each.name else normal == each.name)
            )

        allow = ("*",) if rules.allow is None else versions(rules.allow)
        return cls(registry, name, allow, versions(rules.deny), versions(rules.pin))

    def refusal(self, version: str | None) -> str | None:
        """Why this version is refused. With no version: why every one is."""
        package = f"{self.registry}:{self.name}"
        if "*" in self.deny:
            return f"{package} is on the tenant's deny list"
        if not self.allow:
            return f"{package} is not on the tenant's allow list"
        if version is None:
            return None
        if self._among(version, self.deny):
            return f"{package}=={version} is on the tenant's deny list"
        if not self._among(version, self.allow):
            return f"the tenant's allow list has {package} only in version {_some(self.allow)}"
        if self.pin and not self._among(version, self.pin):
            return f"the tenant pins {package} to version {_some(self.pin)}"
        return None

    def check(self, version: str | None) -> None:
        if reason := self.refusal(version):
            raise PackageDenied(reason)

    def _among(self, version: str, patterns: tuple[str, ...]) -> bool:
        return any(_matches(self.registry, version, pattern) for pattern in patterns)


def _some(versions: tuple[str, ...]) -> str:
    return " or ".join(versions[:5]) + (" or others" if versions[5:] else "")
