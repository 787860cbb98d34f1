"""The commands that list and manage templates."""

import math
from typing import Annotated, Any

import typer

from sandfleet import Client, ImageAlias, TemplateTag
from sandfleet.models.spec.units import MIB, format_bytes, format_size
from sandfleet.models.templates import TemplateVersion

from ..console.output import Columns, Json, print_fields, print_listing, report
from ..options.common import group
from ..options.job import Cpus, Disk, Memory

commands = group("template", "The images that jobs run in.", "sandfleet template build app -f Dockerfile .")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The template.")]
Ref = Annotated[str, typer.Argument(metavar="NAME[@VERSION]", help="The template, or one version of it.")]
Tag = Annotated[str, typer.Argument(metavar="TAG", help="A name for one of its versions.")]
Image = Annotated[str, typer.Argument(metavar="IMAGE", help="As a Dockerfile or a Compose file names it.")]


def _size(version: TemplateVersion) -> str | None:
    return None if version.size is None else format_size(math.ceil(version.size / MIB))


def _bytes(size: int | None) -> str | None:
    return None if size is None else format_bytes(size)


_SIZES: Columns[TemplateVersion] = {
    "SIZE": _size,
    "EXCLUSIVE": lambda t: _bytes(t.exclusive_bytes),
    "SHARED": lambda t: _bytes(t.shared_bytes),
}


@commands.command("list", epilog="Example: sandfleet template list")
def list_templates(json: Json = False) -> None:
    """List the stock templates and yours, each with its current version.

    Of its stored bytes, removing that version would free EXCLUSIVE. Something else needs SHARED too.
    """
    columns: Columns[TemplateVersion] = {
        "NAME": lambda t: t.name,
        "VERSION": lambda t: t.version,
        **_SIZES,
        "WARM": lambda t: t.warm or None,
        "BUILT": lambda t: t.created_at or "stock",
    }
    print_listing(Client().templates(), json, columns)


@commands.command(epilog="Example: sandfleet template history app")
def history(name: Name, json: Json = False) -> None:
    """List a template's versions, newest first."""
    columns: Columns[TemplateVersion] = {
        "VERSION": lambda t: t.version,
        "CURRENT": lambda t: "yes" if t.current else None,
        **_SIZES,
        "DIGEST": lambda t: t.digest and t.digest[:12],
        "BUILT": lambda t: t.created_at,
        "BY JOB": lambda t: t.build,
    }
    print_listing(Client().template_versions(name), json, columns)


@commands.command(epilog="Example: sandfleet template show app@2 --json")
def show(ref: Ref, json: Json = False) -> None:
    """Show a version. Its JSON has the recipe and every package too."""
    found = Client().template(ref)
    settings = {**found.config, **found.startup, "from": found.sources}
    fields = {
        "template": f"{found.name}@{found.version}",
        "digest": found.digest,
        **{heading.lower(): cell(found) for heading, cell in _SIZES.items()},
        "built": found.created_at or "stock",
        "warm": found.warm or None,
        "packages": len(found.packages) or None,
        **{name: str(value) for name, value in settings.items() if value},
    }
    print_fields(found, json, fields)


@commands.command(epilog="Example: sandfleet template rollback app 2")
def rollback(
    name: Name,
    version: Annotated[
        int | None, typer.Argument(metavar="[VERSION]", help="Default: the one before.")
    ] = None,
    json: Json = False,
) -> None:
    """Choose the version that new jobs get. It may also be a later one."""
    chosen = Client().rollback_template(name, version)
    report(chosen, f"{name}@{chosen.version}", json)


@commands.command(epilog="Example: sandfleet template warm app 4 --memory 2G")
def warm(
    name: Name,
    count: Annotated[str, typer.Argument(metavar="N", help="0 leaves it to demand.")],
    cpus: Cpus = None,
    memory: Memory = None,
    disk: Disk = None,
    json: Json = False,
) -> None:
    """Have each worker keep N VMs of its current version ready, for jobs of this size."""
    given: dict[str, Any] = {"count": count, "cpus": cpus, "memory": memory, "disk": disk}
    warmth = Client().warm_template(name, **given)
    report(warmth, f"each worker keeps {warmth.count} of {name} warm, as far as its pool allows", json)


@commands.command(epilog="Example: sandfleet template remove app@1")
def remove(ref: Ref, json: Json = False) -> None:
    """Remove a template, or one version. Jobs and sandboxes that have it already keep it."""
    report(Client().remove_template(ref), f"removed {ref}", json)


@commands.command(epilog="Example: sandfleet template tag app@3 stable")
def tag(ref: Ref, tag: Tag, json: Json = False) -> None:
    """Name a version, so that jobs can ask for NAME:TAG. A tag that another version has moves."""
    made, name = Client().tag_template(ref, tag), ref.partition("@")[0]
    report(made, f"{name}:{tag} is now {name}@{made.version}", json)


@commands.command(epilog="Example: sandfleet template tags app")
def tags(name: Name, json: Json = False) -> None:
    """List a template's tags."""
    columns: Columns[TemplateTag] = {"TAG": lambda each: each.tag, "VERSION": lambda each: each.version}
    print_listing(Client().template_tags(name), json, columns)


@commands.command(epilog="Example: sandfleet template untag app stable")
def untag(name: Name, tag: Tag, json: Json = False) -> None:
    """Remove a tag. Its version stays."""
    report(Client().untag_template(name, tag), f"removed the tag {name}:{tag}", json)


@commands.command(epilog="Example: sandfleet template alias python:3.12 python")
def alias(image: Image, ref: Ref, json: Json = False) -> None:
    """Use a template wherever FROM, a Compose file or an adapter names an image, and never pull that image.

    Without a version, the alias follows the template's current one.
    """
    made = Client().alias_template(image, ref)
    report(made, f"{made.image} is now {made.template}", json)


@commands.command(epilog="Example: sandfleet template aliases")
def aliases(
    image: Annotated[str | None, typer.Argument(metavar="[IMAGE]", help="Only its alias.")] = None,
    json: Json = False,
) -> None:
    """List image aliases, each with the version that it gives now."""
    columns: Columns[ImageAlias] = {
        "IMAGE": lambda each: each.image,
        "TEMPLATE": lambda each: each.template,
        "GIVES": lambda each: each.resolved or "nothing: it was removed",
    }
    print_listing(Client().template_aliases(image), json, columns)


@commands.command(epilog="Example: sandfleet template unalias python:3.12")
def unalias(image: Image, json: Json = False) -> None:
    """Remove an image's alias, so that the image is pulled again. The template stays."""
    removed = Client().unalias_template(image)
    report(removed, f"removed the alias of {removed.image}", json)
