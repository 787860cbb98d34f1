"""Compose stacks on images that are made here."""

import textwrap

from tests.support.containers import busybox_image

BUSYBOX = "tools.test/busybox:1"
SMALL_BUILD = {"memory": "256M", "disk": "1G"}
# Each check starts a process through Docker, which is slow under emulation. So they stop once one passes.
UNTIL_HEALTHY = "interval: 1h, timeout: 5m, start_period: 30m, start_interval: 2s"


def write_files(folder, files):
    """Return the path of the first."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder / next(iter(files))


def succeeded(job):
    """Wait for a build, and return the version that it made."""
    result = job.wait()
    assert result.built, (result.reason, result.stderr.decode())
    return result.built


def import_busybox(fleet, folder):
    image = busybox_image(folder / "busybox", files={"etc/motd": "from the image\n"})
    succeeded(fleet.import_template("busybox", image.folder, **SMALL_BUILD))
    fleet.alias_template(BUSYBOX, "busybox")


def output(box, command, **options):
    end = box.exec(command, **options)
    assert end.exit_code == 0, end
    return end.stdout.decode()
