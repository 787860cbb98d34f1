"""An upstream that speaks the OCI distribution protocol, and so says itself how to log in."""

import json
import re
from collections import OrderedDict
from contextlib import suppress
from urllib.request import parse_http_list, parse_keqv_list

import httpcore
import httpx

from sandfleet_store.runtime.settings import Settings

from ...address_discovery import AddressDiscovery
from ..errors import PackageError, PackageUnavailable
from ..indexes import MALFORMED
from .client import Upstream
from .source import UpstreamSource, setting_of

_REMEMBERED = 1000
_LONGEST_ANSWER = 256 * 1024


class ImageUpstream(Upstream):
    """Its login goes only to the registry, or to the token service that the registry names."""

    def __init__(self, settings: Settings, source: UpstreamSource, discovery: AddressDiscovery) -> None:
        super().__init__(settings, source, discovery)
        self._authorizations: OrderedDict[str, str] = OrderedDict()  # the last one for each repository

    async def _send(self, url: httpx.URL, headers: dict[str, str]) -> httpcore.Response:
        if not (repository := self._repository(url)):
            return await self._request(url, headers)
        # Registries ration each GET of a manifest, but not a HEAD.
        if etag := headers.get("if-none-match"):
            head = await self._authorized("HEAD", url, repository, headers)
            await head.aclose()
            if head.status == 304 or (head.status, httpx.Headers(head.headers).get("etag")) == (200, etag):
                return httpcore.Response(304)
        return await self._authorized("GET", url, repository, headers)

    async def _authorized(
        self, method: str, url: httpx.URL, repository: str, headers: dict[str, str]
    ) -> httpcore.Response:
        if known := self._authorizations.get(repository):
            response = await self._request(url, headers | {"authorization": known}, method)
            # Not every registry challenges an expired token: ECR answers 400 or 403. All challenge none.
            if response.status not in (400, 401, 403):
                return response
            await response.aclose()
            self._authorizations.pop(repository, None)
        response = await self._request(url, headers, method)
        if response.status != 401:
            return response
        await response.aclose()
        challenges = httpx.Headers(response.headers).get_list("www-authenticate")
        if not (authorization := await self._authorize(url, repository, challenges)):
            return response
        self._authorizations[repository] = authorization
        self._authorizations.move_to_end(repository)
        if len(self._authorizations) > _REMEMBERED:
            self._authorizations.popitem(last=False)
        return await self._request(url, headers | {"authorization": authorization}, method)

    def _repository(self, url: httpx.URL) -> str | None:
        """None for an address that is not the registry's, such as the host to which it redirects a blob."""
        match = re.fullmatch(f"{re.escape(self._base_url.path)}v2/(.+)/(?:manifests|blobs)/[^/]+", url.path)
        return match[1] if match and self._is_own(url) else None

    async def _authorize(self, url: httpx.URL, repository: str, challenges: list[str]) -> str | None:
        login, challenge = self._source.authorization, _bearer(challenges)
        if "realm" not in challenge or (login or "").startswith("Bearer "):
            return login
        query = {"scope": f"repository:{repository}:pull"}  # never the challenge's, which may be wider
        query |= {"service": challenge["service"]} if "service" in challenge else {}
        realm = self._next(url, challenge["realm"]).copy_merge_params(query)
        return f"Bearer {await self._token(realm, login)}"

    async def _token(self, realm: httpx.URL, login: str | None) -> str:
        async def send(url: httpx.URL, headers: dict[str, str]) -> httpcore.Response:
            is_realm = (url.scheme, url.netloc) == (realm.scheme, realm.netloc)
            return await self._request(
                url, headers | ({"authorization": login} if login and is_realm else {})
            )

        body = b""
        async with self._follow(str(realm), {"accept": "application/json"}, send) as answer:
            async for chunk in answer.chunks():
                if len(body := body + chunk) > _LONGEST_ANSWER:
                    break
        with suppress(*MALFORMED):
            document = json.loads(body)
            if re.fullmatch("[!-~]+", token := document.get("token") or document["access_token"]):
                return str(token)
        raise PackageUnavailable(f"the token service of {self.title} sent no token")

    def _check(self, status: int, conditional: bool) -> None:
        if status in (401, 403):  # registries do not tell a stranger which repositories exist
            advice = "refuses the login" if self._source.has_login else "wants a login"
            raise PackageError(
                f"{self.title} does not have it, or {advice} in {setting_of(self._source.registry)}"
            )
        if status == 429:
            advice = (
                "" if self._source.has_login else f", or put a login in {setting_of(self._source.registry)}"
            )
            raise PackageUnavailable(f"the worker has reached the rate limit of {self.title}; wait{advice}")
        super()._check(status, conditional)


def _bearer(challenges: list[str]) -> dict[str, str]:
    """The parameters of the Bearer challenge, if there is one."""
    for challenge in challenges:
        if match := re.search(r"(?:^|,)\s*bearer\s+(.*)", challenge, re.IGNORECASE):
            pairs = [each for each in parse_http_list(match[1]) if each.partition("=")[2]]
            return {name.lower(): value for name, value in reversed(parse_keqv_list(pairs).items())}
    return {}
