"""The clients' calls about templates."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Unpack

import sandfleet

from . import models
from .errors import InvalidRequest
from .jobs import AsyncJob, Job
from .keywords import Amount, BuildOptions, ImportOptions, Pathlike
from .transport.connections import run_sync
from .transport.session import ApiSession


def _route(name: str, tail: str = "") -> str:
    if not re.fullmatch(models.templates.TEMPLATE_NAME, name):
        raise InvalidRequest(
            f"{name!r:.80} is not a template's name: use up to 63 of a-z, 0-9, '.', '_' and '-'"
        )
    return f"/v1/templates/{name}{tail}"


def _tag_route(name: str, tag: str) -> str:
    if not re.fullmatch(models.templates.TAG_NAME, tag):
        raise InvalidRequest(f"{tag!r:.80} is not a tag: use up to 128 of a-z, 0-9, '.', '_' and '-'")
    return _route(name, f"/tags/{tag}")


def _split_version(ref: str) -> tuple[str, int | None]:
    name, pinned, version = ref.partition("@")
    if pinned and not version.isdecimal():
        raise InvalidRequest(f"{ref!r:.80} does not end in the number of a version")
    return name, int(version) if pinned else None


class AsyncTemplateCalls:
    _session: ApiSession
    run: Callable[..., Awaitable[sandfleet.Result]]

    async def build_template(self, name: str, **options: Unpack[BuildOptions]) -> AsyncJob:
        """Queue the build of a new version, from a Dockerfile, a `compose` file, or a `base` and `run`."""
        from .transfer.builds.submission import BuildSubmission

        build = BuildSubmission(
            self._session, _route(name, "/builds"), options, BuildOptions.__optional_keys__
        )
        is_stack = options.get("compose") is not None
        queued = build.from_compose(self, self.run) if is_stack else build.from_dockerfile(self)
        return AsyncJob(self._session, await queued)

    async def check_compose(
        self,
        compose: Pathlike | Mapping[str, Any],
        *,
        context: Pathlike | None = None,
        env: Mapping[str, str] | None = None,
    ) -> sandfleet.ComposeCheck:
        """Have Compose read a file in a VM, and report what a build would need and refuse."""
        from .transfer.builds.submission import BuildSubmission

        options = {"compose": compose, "context": context, "env": env}
        return await BuildSubmission(self._session, "", options, frozenset(options)).check_compose(self.run)

    async def import_template(
        self, name: str, source: Pathlike, *, image: str | None = None, **options: Unpack[ImportOptions]
    ) -> AsyncJob:
        """Queue the import of a container image as a new version."""
        from .transfer.builds.submission import BuildSubmission

        build = BuildSubmission(
            self._session, _route(name, "/builds"), options, ImportOptions.__optional_keys__
        )
        return AsyncJob(self._session, await build.from_image(source, image))

    async def templates(self) -> list[sandfleet.TemplateVersion]:
        """The stock templates and the tenant's own, each at its current version."""
        return await self._session.listing("/v1/templates", "templates", sandfleet.TemplateVersion)

    async def template(self, ref: str) -> sandfleet.TemplateDetails:
        """The version `NAME@VERSION`, or the current one of `NAME`, with its recipe and packages."""
        return sandfleet.TemplateDetails.model_validate(await self._request_version("GET", ref))

    async def template_versions(self, name: str) -> list[sandfleet.TemplateVersion]:
        """A template's versions, newest first."""
        return await self._session.listing(_route(name, "/versions"), "templates", sandfleet.TemplateVersion)

    async def rollback_template(self, name: str, version: int | None = None) -> sandfleet.TemplateVersion:
        """Choose the version that new jobs get, by default the one before. It may also be a later one."""
        if version is None:  # named outright, so that a repeated request goes no further back
            versions = await self.template_versions(name)
            current = next(each.version for each in versions if each.current)
            version = next((each.version for each in versions if each.version < current), None)
        route = _route(name, "/rollback")
        return await self._session.fetch(sandfleet.TemplateVersion, "POST", route, body={"version": version})

    async def warm_template(
        self,
        name: str,
        count: int,
        *,
        cpus: int | None = None,
        memory: Amount | None = None,
        disk: Amount | None = None,
    ) -> sandfleet.Warmth:
        """Have each worker keep `count` VMs of the current version ready, for jobs of this size."""
        wanted = sandfleet.Warmth.parse_given({"count": count, "cpus": cpus, "memory": memory, "disk": disk})
        return await self._session.fetch(
            sandfleet.Warmth, "PUT", _route(name, "/warm"), body=wanted.request_body()
        )

    async def remove_template(self, ref: str) -> list[sandfleet.TemplateVersion]:
        """Remove a template, or only `NAME@VERSION`. Jobs and sandboxes that have it already keep it."""
        removed = await self._request_version("DELETE", ref)
        return models.templates.TemplateList.model_validate(removed).templates

    async def enqueue_build(self, name: str, request: Mapping[str, Any]) -> AsyncJob:
        """Queue a build as the HTTP API takes it, with `upload`'s sources. No local file is read."""
        asked = models.templates.BuildRequest.parse(dict(request))
        return AsyncJob(self._session, await self._session.submit(_route(name, "/builds"), asked))

    async def template_tags(self, name: str) -> list[sandfleet.TemplateTag]:
        """A template's tags, by name."""
        return await self._session.listing(_route(name, "/tags"), "tags", sandfleet.TemplateTag)

    async def tag_template(self, ref: str, tag: str) -> sandfleet.TemplateTag:
        """Have `NAME:TAG` stand for `NAME@VERSION`, or for the version of `NAME` that is current now."""
        name, version = _split_version(ref)
        return await self._session.fetch(
            sandfleet.TemplateTag, "PUT", _tag_route(name, tag), body={"version": version}
        )

    async def untag_template(self, name: str, tag: str) -> sandfleet.TemplateTag:
        """Remove a tag. Its version stays."""
        return await self._session.fetch(sandfleet.TemplateTag, "DELETE", _tag_route(name, tag))

    async def alias_template(self, image: str, template: str) -> sandfleet.ImageAlias:
        """Have Dockerfiles, Compose files and adapters use `NAME` or `NAME@VERSION` for an image's name."""
        body = models.templates.AliasRequest.parse({"image": image, "template": template}).model_dump()
        return await self._session.fetch(sandfleet.ImageAlias, "PUT", "/v1/aliases", body=body)

    async def template_aliases(self, image: str | None = None) -> list[sandfleet.ImageAlias]:
        """The tenant's image aliases, or only the one that applies to `image`, if any does."""
        return await self._session.listing("/v1/aliases", "aliases", sandfleet.ImageAlias, image=image)

    async def unalias_template(self, image: str) -> sandfleet.ImageAlias:
        """Remove an image's alias, so that the image is pulled again. The template stays."""
        return await self._session.fetch(
            sandfleet.ImageAlias, "DELETE", "/v1/aliases", params={"image": image}
        )

    async def _request_version(self, method: str, ref: str) -> Any:
        name, version = _split_version(ref)
        return await self._session.call(method, _route(name), params={"version": version})


class TemplateCalls:
    _async: AsyncTemplateCalls

    def build_template(self, name: str, **options: Unpack[BuildOptions]) -> Job:
        """Queue the build of a new version, from a Dockerfile, a `compose` file, or a `base` and `run`.

        With `compose`, `context` is the folder that it may read, and `env` adds to your variables. Otherwise
        `dockerfile` defaults to the one in `context`, and `context` to the Dockerfile's folder. The build is
        a job, whose result has the new `NAME@VERSION` in `built`. `on_progress` gets a line for each pull and
        upload of an image, and `on_uploaded` is called just before the build is queued.
        """
        return Job(run_sync(self._async.build_template(name, **options)))

    def check_compose(
        self,
        compose: Pathlike | Mapping[str, Any],
        *,
        context: Pathlike | None = None,
        env: Mapping[str, str] | None = None,
    ) -> sandfleet.ComposeCheck:
        """Have Compose read a file in a VM, and report what a build would need and refuse.

        Nothing is pulled or built. The arguments are those of `build_template`.
        """
        return run_sync(self._async.check_compose(compose, context=context, env=env))

    def import_template(
        self, name: str, source: Pathlike, *, image: str | None = None, **options: Unpack[ImportOptions]
    ) -> Job:
        """Queue the import of a container image as a new version. The rest is as for `build_template`.

        `source` is a registry's reference, a `docker save` or OCI archive, an OCI layout, or a tar of a root
        file system. `image` picks one of several in it, by name, tag or digest.
        """
        return Job(run_sync(self._async.import_template(name, source, image=image, **options)))

    def templates(self) -> list[sandfleet.TemplateVersion]:
        """The stock templates and the tenant's own, each at its current version."""
        return run_sync(self._async.templates())

    def template(self, ref: str) -> sandfleet.TemplateDetails:
        """The version `NAME@VERSION`, or the current one of `NAME`, with its recipe and packages."""
        return run_sync(self._async.template(ref))

    def template_versions(self, name: str) -> list[sandfleet.TemplateVersion]:
        """A template's versions, newest first."""
        return run_sync(self._async.template_versions(name))

    def rollback_template(self, name: str, version: int | None = None) -> sandfleet.TemplateVersion:
        """Choose the version that new jobs get, by default the one before. It may also be a later one."""
        return run_sync(self._async.rollback_template(name, version))

    def warm_template(
        self,
        name: str,
        count: int,
        *,
        cpus: int | None = None,
        memory: Amount | None = None,
        disk: Amount | None = None,
    ) -> sandfleet.Warmth:
        """Have each worker keep `count` VMs of the current version ready, for jobs of this size."""
        return run_sync(self._async.warm_template(name, count, cpus=cpus, memory=memory, disk=disk))

    def remove_template(self, ref: str) -> list[sandfleet.TemplateVersion]:
        """Remove a template, or only `NAME@VERSION`. Jobs and sandboxes that have it already keep it."""
        return run_sync(self._async.remove_template(ref))

    def enqueue_build(self, name: str, request: Mapping[str, Any]) -> Job:
        """Queue a build as the HTTP API takes it, with `upload`'s sources. No local file is read."""
        return Job(run_sync(self._async.enqueue_build(name, request)))

    def template_tags(self, name: str) -> list[sandfleet.TemplateTag]:
        """A template's tags, by name."""
        return run_sync(self._async.template_tags(name))

    def tag_template(self, ref: str, tag: str) -> sandfleet.TemplateTag:
        """Have `NAME:TAG` stand for `NAME@VERSION`, or for the version of `NAME` that is current now."""
        return run_sync(self._async.tag_template(ref, tag))

    def untag_template(self, name: str, tag: str) -> sandfleet.TemplateTag:
        """Remove a tag. Its version stays."""
        return run_sync(self._async.untag_template(name, tag))

    def alias_template(self, image: str, template: str) -> sandfleet.ImageAlias:
        """Have Dockerfiles, Compose files and adapters use `NAME` or `NAME@VERSION` for an image's name.

        Names are compared as Docker does, so `python` is `library/python:latest`. `NAME` follows the
        template's current version. The image is then never pulled, even if the template is removed.
        """
        return run_sync(self._async.alias_template(image, template))

    def template_aliases(self, image: str | None = None) -> list[sandfleet.ImageAlias]:
        """The tenant's image aliases, or only the one that applies to `image`, if any does."""
        return run_sync(self._async.template_aliases(image))

    def unalias_template(self, image: str) -> sandfleet.ImageAlias:
        """Remove an image's alias, so that the image is pulled again. The template stays."""
        return run_sync(self._async.unalias_template(image))
