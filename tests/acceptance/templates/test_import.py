import json
import re
import shutil
from pathlib import Path

import pytest

from sandfleet.models.local.config import cache
from sandfleet_templates.kit.layer import ensure_layer
from sandfleet_templates.progress import silent
from tests.support.oci import Layout, Registry, needs_image_tools, tool
from tests.support.processes import wait_until
from tests.support.tars import file, folder, link, tar
from tests.support.templates import SHAPE, built, template

pytestmark = needs_image_tools

LOOK = "echo $A $PWD $(id -u); ls /data /gone 2>/dev/null; stat -c '%u %a %h' /owned"


def program(path):
    return file(str(path).lstrip("/"), Path(path).read_bytes(), mode=0o755)


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    (root / "data").mkdir()
    (root / "data/new").touch()
    shell = [file("bin/busybox", ensure_layer(cache(), None, silent).busybox.read_bytes(), mode=0o755)]
    shell += [link(f"bin/{name}", "busybox") for name in ("sh", "id", "ls", "stat")]
    owned = [file("owned", uid=1234, mode=0o640), link("twin", "owned", b"1")]
    image = Layout(root / "layout").add_layer(
        tar(*shell, *owned, folder("app"), file("gone"), file("data/old"))
    )
    image.insert("--whiteout", "/gone").insert("--opaque", root / "data", "/data")
    return image.configure(env="A=1", workingdir="/app", user="1000", entrypoint="false", cmd="false")


@pytest.mark.parametrize(
    "route",
    [
        "registry",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("docker-archive", "oci-archive", "oci")),
    ],
)
def test_an_image_runs_with_its_settings_and_whiteouts_by_each_route(cluster, fleet, layout, tmp_path, route):
    if route == "registry":
        with Registry(tmp_path / "registry") as registry:
            done = template(cluster, "import", route, registry.push(layout, "app:1"))
    else:
        layout.copy(f"{route}:{tmp_path}/image:app", *["--dest-compress-format=zstd"] * (route == "oci"))
        done = template(cluster, "import", route, tmp_path / "image")
    assert done.stdout == f"{route}@1\n".encode()
    result = fleet.run(LOOK, template=route, **SHAPE)
    assert (result.stdout, result.template) == (b"1 /app 1000\n/data:\nnew\n1234 640 2\n", f"{route}@1")
    shown = json.loads(template(cluster, "show", route, "--json").stdout)
    assert (shown["config"]["entrypoint"], shown["config"]["cmd"]) == (["false"], ["false"])
    assert [digest[:7] for digest in shown["sources"].values()] == ["sha256:"]


@pytest.mark.skipif(not shutil.which("musl-gcc"), reason="needs musl-tools, which infra/test installs")
@pytest.mark.full
def test_programs_of_glibc_and_musl_run_from_a_tarball_with_no_shell(cluster, fleet, tmp_path):
    (tmp_path / "hello.c").write_text('#include <stdio.h>\nint main(void) { puts("from musl"); }')
    tool("musl-gcc", "-o", tmp_path / "hello", tmp_path / "hello.c")
    libraries = [*re.findall(r"/\S+", tool("ldd", "/bin/echo")), "/lib/ld-musl-x86_64.so.1", "/bin/echo"]
    hello = file("hello", (tmp_path / "hello").read_bytes(), mode=0o755)
    (tmp_path / "root.tar").write_bytes(tar(hello, *map(program, libraries)).getvalue())
    template(cluster, "import", "bare", tmp_path / "root.tar")
    said = [
        fleet.run(argv, template="bare", **SHAPE) for argv in (["/hello"], ["echo", "from glibc"], "true")
    ]
    assert [(each.exit_code, each.stdout) for each in said] == [
        (0, b"from musl\n"),
        (0, b"from glibc\n"),
        (127, b""),
    ]


@pytest.mark.full
def test_from_pulls_an_image(cluster, fleet, layout, tmp_path):
    with Registry(tmp_path / "registry") as registry:
        text = f"FROM {registry.push(layout, 'app:1')}\nUSER 0\nRUN echo $A > seen\n"
        built(cluster, "pulled", tmp_path / "context", text)
    assert fleet.run("read a < seen; echo $a", template="pulled", **SHAPE).stdout == b"1\n"


@pytest.mark.full
def test_a_bad_image_gets_a_clear_error_and_leaves_nothing(cluster, layout, tmp_path):
    token = cluster.add_tenant("careless")
    layout.copy(f"oci-archive:{tmp_path}/whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:500_000])
    Layout(tmp_path / "arm", architecture="arm64").add_layer(tar(file("a"))).copy(
        f"oci-archive:{tmp_path}/arm.tar"
    )
    with open(tmp_path / "huge", "wb") as huge:
        huge.truncate(33 << 30)
    tool("tar", "--sparse", "-cf", tmp_path / "huge.tar", "-C", tmp_path, "huge")
    (tmp_path / "broken").write_bytes(tar(file("a")).getvalue())
    for source, cause, *flags in [
        ("cut", "truncated"),
        ("arm.tar", "arm64"),
        ("huge.tar", "limit of 32768 MiB"),
        ("broken", "did not start", "--start", '["/missing"]'),
    ]:
        done = template(cluster, "import", "bad", tmp_path / source, *flags, token=token, check=False)
        assert (done.returncode, cause in done.stderr.decode().splitlines()[-1]) == (1, True), done.stderr
    assert b"bad" not in template(cluster, "list", token=token).stdout
    assert cluster.call("GET", "/v1/tenants/careless")["snapshot_bytes"] == 0
    wait_until(lambda: not any((cluster.workers[0].home / "worker/spool").iterdir()), "the spool to empty")
    assert cluster.worker_status("worker-1")["last_fault"] is None
