import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import SANDFLEET, SMALL, clean_environment
from tests.support.internet import need_network
from tests.support.processes import scaled, wait_until
from tests.support.s3 import TOOLS
from tests.support.templates import SHAPE, built, template

CHANGES = """\
FROM base AS first
COPY tree /tree
RUN <<EOF
set -e
echo ran first
cd /tree
rm gone; mv moved renamed; rm -r remade; mkdir remade; touch remade/new
echo data > kept/$(printf %0150d 0); ln kept/0* hard; ln -s $(printf %0150d 1) link
mkfifo fifo; mknod device c 1 3; chown 70000:7 hard; chmod 4750 hard
EOF

FROM base
COPY --from=first /tree /tree
ARG LAST
RUN echo ran last; echo $LAST > /last; rm /etc/machine-id; rm -rf /lib/modules
"""


def test_each_kind_of_change_is_kept_and_a_rebuild_runs_only_what_changed(cluster, fleet, tmp_path):
    for name in ("gone", "moved/inner/file", "remade/old", "kept/old", "ignored"):
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).touch()
    (tmp_path / ".dockerignore").write_text("**/ignored")
    logs = [built(cluster, "changes", tmp_path, CHANGES, f"--build-arg=LAST={n}").stderr for n in (1, 2)]
    assert [[line for line in log.splitlines() if line.startswith(b"ran")] for log in logs] == [
        [b"ran first", b"ran last"],
        [b"ran last"],
    ]
    look = (
        "cd /tree; find * | sed s/000*/0/ | sort | xargs; stat -c '%u:%g %a %h' hard; stat -c %F fifo device"
    )
    result = fleet.run(f"{look}; readlink link | wc -c; cat /last hard; ls /etc", template="changes", **SHAPE)
    assert result.stdout.decode().splitlines() == [
        "device fifo hard kept kept/0 kept/old link remade remade/new "
        "renamed renamed/inner renamed/inner/file",
        *("70000:7 4750 2", "fifo", "character special file", "151", "2", "data"),
        *("group", "hostname", "hosts", "machine-id", "mtab", "passwd", "resolv.conf"),
    ]


@pytest.mark.full
def test_an_aliased_image_is_built_from_its_template(cluster, fleet, tmp_path):
    (tmp_path / "mark").write_text("from the template")
    built(cluster, "stand-in", tmp_path, "FROM base\nCOPY mark /mark\n")
    fleet.alias_template("registry.test/app", "stand-in")
    dockerfile = "FROM registry.test/app:latest\nCOPY --from=registry.test/app /mark /copy\n"
    built(cluster, "aliased", tmp_path, dockerfile)
    assert fleet.run("cat /mark /copy", template="aliased", **SHAPE).stdout == b"from the template" * 2
    assert set(fleet.template("aliased").sources.values()) == {"stand-in@1"}


@pytest.mark.full
def test_a_failed_build_names_its_line_and_leaves_the_current_version(cluster, fleet, tmp_path):
    need_network()
    built(cluster, "steady", tmp_path, "FROM base\nENV V=1")
    failed = built(cluster, "steady", tmp_path, "FROM base\n\nRUN wget http://a.test/ || exit 7", check=False)
    assert (failed.returncode, failed.stdout) == (7, b"")
    assert b"failed: line 3, RUN wget" in failed.stderr
    assert b"the network denied a.test: not in network.allow" in failed.stderr
    assert [
        each["version"] for each in json.loads(template(cluster, "history", "steady", "--json").stdout)
    ] == [1]


@pytest.mark.full
def test_jobs_begin_with_what_the_start_command_began(cluster, fleet):
    serve = "sleep 1; date +%s%N > /tmp/index.html; exec httpd -f -v -p 8000 -h /tmp"
    get = "wget -qO- http://127.0.0.1:8000/"
    template(cluster, "build", "served", "--base", "base", "--start", serve, "--ready", get)
    first, second = (fleet.run(get, template="served", after="freeze", **SHAPE) for _ in range(2))
    assert (first.state, first.stdout) == ("succeeded", second.stdout), (
        "it was started once, before the snapshot"
    )
    assert fleet.run(get, from_=first.id, disk_only=True).stdout > first.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--start", "echo no database; exit 3", "--ready", "false"], "exited with 3, and said: no database"),
        pytest.param(
            ["--start", "sleep 600"], "waited 2 s for its start command to end", marks=pytest.mark.full
        ),
        (["--systemd"], "the image has no /lib/systemd/systemd"),
    ],
    ids=["exits", "hangs", "no systemd"],
)
def test_a_template_that_does_not_come_up_is_not_published(cluster, flags, cause):
    timeout = ["--ready-timeout", "2"] if "sleep 600" in flags else []
    done = template(cluster, "build", "down", "--base", "base", *flags, *timeout, check=False)
    assert (done.returncode, cause in done.stderr.decode()) == (1, True), done.stderr


@pytest.mark.full
def test_an_interrupt_cancels_a_build_whose_log_is_live(cluster):
    argv = [*SANDFLEET, "template", "build", "slow", "--base", "base", "--run", "echo alive; sleep 600"]
    env = clean_environment(url=cluster.servers[0].url, token=cluster.token)
    with subprocess.Popen([*argv, "--memory=128M"], env=env, stderr=subprocess.PIPE) as process:
        assert b"alive\n" in process.stderr
        process.terminate()
        assert process.wait(scaled(60)) == 130
    wait_until(lambda: not any((cluster.workers[0].home / "worker/spool").iterdir()), "the spool to empty")


@pytest.mark.full
def test_the_flask_example(cluster, registries):
    need_network()
    if not (wheels := list((Path(TOOLS).parent / "wheels").glob("*.whl"))):
        pytest.skip("needs Flask's wheels, which infra/test downloads")
    for wheel in wheels:
        registries.add_wheel_file(wheel.name, wheel.read_bytes())
    env = clean_environment(url=cluster.servers[0].url, token=cluster.token)
    script = Path(__file__).parents[3] / "examples/flask/serve.py"
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, timeout=scaled(850))
    assert done.stdout == b"flask@1\nHello from Flask, on 2 CPUs\n", done.stderr.decode()
    packages = json.loads(template(cluster, "show", "flask", "--json").stdout)["packages"]
    assert {("python", "flask"), ("dpkg", "git")} <= {
        (each["kind"], each["name"].lower()) for each in packages
    }


@pytest.mark.full
def test_a_start_that_hangs_in_a_jobs_vm_ends_with_that_job(cluster, fleet):
    fussy = ["--start", "true", "--ready", '[ "$(nproc)" = 1 ]']
    template(cluster, "build", "fussy", "--base", "base", *fussy)
    [worker] = cluster.workers
    wait_until(lambda: not worker.vms(), "the build's VM to end")
    job = fleet.submit("true", template="fussy", cpus=2, **SHAPE)
    wait_until(worker.vms, "its VM")
    job.cancel()
    assert (job.wait().state, worker.vms()) == ("cancelled", set())


def test_a_build_ends_at_its_timeout(cluster):
    done = template(
        cluster, "build", "late", "--base", "base", "--run", "sleep 600", "--timeout=2", check=False
    )
    assert (done.returncode, b"the build ran past its timeout" in done.stderr) == (124, True)


@pytest.mark.full
def test_a_build_outgrows_its_disk_only_into_space_that_no_job_has_reserved(cluster, fleet, tmp_path):
    (tmp_path / "large").write_bytes(random.Random(0).randbytes(80 << 20))
    arguments = cluster, "large", tmp_path, "FROM base\nCOPY large /\nRUN true", "--disk=64M"
    all_that_is_free = min(shutil.disk_usage(cluster.folder).free >> 30, 1000)
    with fleet.sandbox(idle_timeout=0, **SMALL | {"disk": f"{all_that_is_free + 1}G"}):
        assert b"build it with a larger --disk" in built(*arguments, check=False).stderr
    wait_until(lambda: not cluster.workers[0].vms(), "the sandbox's VM to end")
    built(*arguments)
