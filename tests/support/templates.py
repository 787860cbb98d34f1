"""Making templates through the command line."""

from tests.support.cluster import SMALL

SHAPE = {name: SMALL[name] for name in ("memory", "disk")}


def template(cluster, verb, *arguments, check=True, timeout=900, **options):
    """Builds and imports get small VMs, unless the arguments say otherwise."""
    given = {str(each).partition("=")[0] for each in arguments}
    small = [f"--{name}={value}" for name, value in SHAPE.items() if f"--{name}" not in given]
    flags = small if verb in ("build", "import") else []
    return cluster.cli("template", verb, *flags, *arguments, check=check, timeout=timeout, **options)


def built(cluster, name, folder, dockerfile, *arguments, **options):
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_text(dockerfile)
    return template(cluster, "build", name, folder, *arguments, **options)


def image_of(cluster, name):
    """The ext4 file of a template that the cluster's first worker has built, and its configuration."""
    shown = cluster.call("GET", f"/v1/templates/{name}")
    return next(cluster.workers[0].home.rglob(f"parts/**/{shown['digest']}*")), shown["config"]
