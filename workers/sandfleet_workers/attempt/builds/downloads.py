"""Fetches the URLs and Git repositories of ADD, in a stock VM that has the build's network."""

import hashlib
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from sandfleet.errors import InvalidRequest
from sandfleet.models.dockerfile.remote import GitSource, UrlSource
from sandfleet.models.results import NetworkReport
from sandfleet.models.spec.network import WEB_PORTS
from sandfleet_templates import stock
from sandfleet_templates.dockerfile import FetchStep
from sandfleet_templates.dockerfile.build import FETCHED
from sandfleet_templates.dockerfile.files import chain_key
from sandfleet_templates.rootfs.budget import Budget
from sandfleet_templates.rootfs.nodes import split
from sandfleet_templates.rootfs.trees import Listing

from ...guest import GuestContext
from ...network.outbound import basic_login
from ...parts.pins import Pins
from ...pool.stock_images import StockImages
from .layer_cache import LayerCache
from .step_vms import StepFailed, StepVms, spool

_FOLDER = "/var/tmp/download"
_GIT_PORT = 9418
_TEMPLATE = "code"  # which has curl, git and the public authorities

# The user's text reaches these only through variables.
_URL = f"""
set -e
curl --silent --show-error --fail --location --globoff --remote-time --retry 2 \\
    --proto =http,https --proto-redir =http,https ${{AUTH:+--header "Authorization: $AUTH"}} \\
    --output {FETCHED} --url "$URL"
[ -e {FETCHED} ] || : > {FETCHED}
chmod 600 {FETCHED}
"""
_GIT = f"""
set -e
export GIT_TERMINAL_PROMPT=0 GIT_ALLOW_PROTOCOL=http:https:git
[ -z "$AUTH" ] || git config --global "http.$SCOPE.extraHeader" "Authorization: $AUTH"
git init --quiet --initial-branch=master --template= ../clone
cd ../clone
git config core.logAllRefUpdates false
git remote add origin "$URL"
if git fetch --quiet --depth=1 --no-tags origin "${{REF:-HEAD}}"; then
    commit=$(git rev-parse 'FETCH_HEAD^{{commit}}') object=$(git rev-parse FETCH_HEAD)
    case $(cut -f3 .git/FETCH_HEAD) in
        "tag '"*) git update-ref "refs/tags/${{REF#refs/tags/}}" "$object" ;;
        "branch '"*) git update-ref "refs/heads/${{REF#refs/heads/}}" "$commit" ;;
    esac
else  # a server may not give a single commit, or a shallow history
    git fetch --quiet --tags origin '+refs/heads/*:refs/remotes/origin/*' HEAD
    commit=$(git rev-parse --quiet --verify "${{REF:-FETCH_HEAD}}^{{commit}}" ||
        git rev-parse --verify "origin/${{REF#refs/heads/}}^{{commit}}") object=$commit
fi
case "$commit" in "$COMMIT"*) ;; *) case "$object" in "$COMMIT"*) ;; *)
    echo "the commit is $commit, not $COMMIT" >&2
    exit 1
esac esac
git checkout --quiet --detach "$commit"
[ -z "$SUBMODULES" ] || git submodule --quiet update --init --recursive --depth=1
if [ -n "$KEEP" ] && [ -z "$SUBFOLDER" ]; then
    rm -f .git/FETCH_HEAD .git/index
    git read-tree HEAD  # an index with no times, so that equal commits give equal files
else
    find . -name .git -prune -exec rm -rf {{}} +
fi
[ -d "./$SUBFOLDER" ] && [ "$(realpath "./$SUBFOLDER")" = "$PWD${{SUBFOLDER:+/$SUBFOLDER}}" ] || {{
    echo "the repository has no folder $SUBFOLDER" >&2
    exit 1
}}
mv "$PWD/$SUBFOLDER" {_FOLDER}/{FETCHED}
"""


class SourceFetcher:
    def __init__(self, vms: StepVms, images: StockImages, layers: LayerCache, pins: Pins) -> None:
        self._vms, self._images, self._layers, self._pins = vms, images, layers, pins

    async def fetch(self, fetch: FetchStep) -> Path:
        """Only what its checksum or commit fixes is cached. All else may have changed."""
        source, spec = fetch.source, self._vms.attempt.claim.spec
        authorization = self._authorization(source)
        key = chain_key("download", source)
        is_kept = _is_fixed(source) and not authorization
        if is_kept and spec.cache and (part := await self._layers.fetch(key, self._pins)):
            self._vms.output.notice("cached")
            return self._pins.path(part.sha256)
        tar = await self._download(fetch, authorization)
        if is_kept:
            await self._layers.add(key, self._pins, await self._pins.add(tar))
        return tar

    async def _download(self, fetch: FetchStep, authorization: str) -> Path:
        vms, source = self._vms, fetch.source
        image = await self._images.get(stock.pinned(_TEMPLATE), vms.output.notice)
        script, env = _URL, {**image.env, "URL": source.url, "AUTH": authorization}
        if isinstance(source, GitSource):
            script, env = _GIT, env | _git_variables(source)
        async with vms.boot(fetch.step, image) as vm:
            outcome = await vms.run(vm, context := GuestContext(_FOLDER, "0"), ["/bin/sh", "-c", script], env)
            if outcome.state != "succeeded":
                cause = outcome.reason or _advice(source, vm.egress.report())
                raise StepFailed(fetch.step, replace(outcome, reason=cause))
            tar = await spool(vm.machine.guest.pack(context, _FOLDER), vms.folder)
        if isinstance(source, UrlSource) and source.sha256:
            with fetch.step.located_errors():
                await vms.in_thread(partial(_check_digest, tar, source.sha256, vms.folder.budget()))
        return tar

    def _authorization(self, source: UrlSource | GitSource) -> str:
        """From the secrets whose ids BuildKit has set aside for this."""
        host = source.host
        if isinstance(source, UrlSource):
            headers, tokens = [f"HTTP_AUTH_HEADER_{host}"], [f"HTTP_AUTH_TOKEN_{host}"]
        else:
            headers, tokens = (
                [f"GIT_AUTH_{kind}.{host}", f"GIT_AUTH_{kind}"] for kind in ("HEADER", "TOKEN")
            )
        for header, token in zip(map(self._vms.secret, headers), map(self._vms.secret, tokens), strict=True):
            if header:
                return header.in_guest.strip()
            if token and isinstance(source, UrlSource):
                return f"Bearer {token.in_guest.strip()}"
            if token:
                return basic_login("x-access-token", token.in_guest.strip())
        if isinstance(source, GitSource) and (url := urlsplit(source.url)).username:
            return basic_login(unquote(url.username), unquote(url.password or ""))
        return ""


def _advice(source: UrlSource | GitSource, report: dict[str, Any] | None) -> str:
    """A name whose lookup was denied comes with no port. With no network, there is no report."""
    url = urlsplit(source.url)
    own_port = url.port or (_GIT_PORT if url.scheme == "git" else None)
    denied = [(source.host, own_port)]
    if report:
        decisions = NetworkReport.model_validate(report).denied
        denied = [(d.host, d.port or (own_port if d.host == source.host else None)) for d in decisions]
    if not denied:
        return "cannot fetch it; the log says why"
    host, port = denied[0]
    destination = host if not port or port in WEB_PORTS else f"{host}:{port}"
    return (
        f"the build may not reach {host}; pass --allow {destination}, "
        "and --packages for the registries that its other steps need"
    )


def _is_fixed(source: UrlSource | GitSource) -> bool:
    if isinstance(source, UrlSource):
        return bool(source.sha256)
    return any(re.fullmatch(r"[0-9a-f]{40}", each) for each in (source.commit, source.ref))


def _git_variables(source: GitSource) -> dict[str, str]:
    switches = {"KEEP": "1" * source.keeps_git_dir, "SUBMODULES": "1" * source.submodules}
    url = urlsplit(source.url)
    url = url._replace(netloc=url.netloc.rpartition("@")[2])  # or .git/config would keep its password
    return {
        "URL": url.geturl(),
        "REF": source.ref,
        "SUBFOLDER": source.folder,
        "COMMIT": source.commit,
        "SCOPE": url._replace(path="/").geturl(),
        **switches,
    }


def _check_digest(tar: Path, expected: str, budget: Budget) -> None:
    total = hashlib.sha256()
    with tar.open("rb") as file:
        listing = Listing(file, budget, "What was fetched")
        for chunk in listing.content(node) if (node := listing.names.find(split(FETCHED))) else ():
            total.update(chunk)
    if total.hexdigest() != expected:
        raise InvalidRequest(f"the file's checksum is sha256:{total.hexdigest()}, not the one given")
