"""Volumes and caches, in real VMs."""

import secrets

import pytest

from sandfleet import Conflict
from tests.support.cluster import SMALL

AWAKE = {**SMALL, "idle_timeout": 0}
# All that a volume keeps of its files. A folder's size and a file's link count are the file system's own.
DESCRIBE = """cd /data; find . -mindepth 1 | sort | while IFS= read -r name; do
    stat -c '%N %F %a %u:%g %Y' "$name"; [ -f "$name" ] && md5sum < "$name"; done; true"""
STEPS = [
    "mkdir -p a/b/c empty; echo one > a/b/c/f; echo two > a/g; ln a/g hard; ln -s a/g soft; mkfifo pipe",
    "echo x > .wh.hard; echo y > \"$(printf 'odd \\377 name')\"; chown 7:8 a/b; chmod 4750 a/b/c/f",
    "mv stored moved; echo more >> moved/deep/one; rm moved/two",
    "mv moved/deep a/b/deep; rm -r a/b/c; echo file > a/b/c",
    "mv a/b/deep stored; rm -r moved; mkdir moved; rm soft; mkdir soft; touch -d 2001-02-03 kept",
    "true",
    "rm -r a stored",
]


@pytest.fixture
def name():
    return f"v{secrets.token_hex(4)}"


def mount(name, mode="exclusive", path="/data", **more):
    return [{"name": name, "path": path, "mode": mode, **more}]


def run(sdk, command, volumes, **fields):
    result = sdk.run(command, **SMALL | fields, volumes=volumes)
    assert result.state == "succeeded", (result.reason, result.stderr)
    return result.stdout.decode(errors="replace")


def read(sdk, name, command="cat /data/*"):
    return run(sdk, command, mount(name, "read_only"))


def sh(box, command):
    done = box.exec(command)
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode(errors="replace")


def test_each_freeze_saves_the_files_exactly_as_the_sandbox_has_them(sdk, name):
    run(
        sdk,
        "cd /data; mkdir -p stored/deep; seq 9 | tee stored/deep/one stored/deep/same stored/two > kept",
        mount(name),
    )
    with sdk.sandbox(**AWAKE, volumes=mount(name)) as box:
        for step in STEPS:
            expected = sh(box, f"set -e; cd /data; {step}; set +e; {DESCRIBE}")
            box.freeze()
            assert read(sdk, name, DESCRIBE) == expected, step
        waiting = sdk.submit("cat /data/last", **SMALL | {"disk": "512M"}, volumes=mount(name))
        assert waiting.status().waiting == f"waiting for the volume {name}, which {box.id} has"
        sh(box, "echo at the end > /data/last")
    assert waiting.wait().stdout == b"at the end\n"


def test_a_freeze_saves_the_last_write_of_a_command_that_runs_on_afterwards(sdk, name):
    with sdk.sandbox(**AWAKE, volumes=mount(name)) as box:
        count = "while :; do echo >> /data/lines; usleep 20000; done"
        sh(box, f"echo > /data/lines; setsid sh -c '{count}' > /dev/null 2>&1 &")
        snapshot = box.freeze().snapshot
        lines = run(sdk, "wc -l < /data/lines", [], from_=snapshot, disk_only=True)
        assert read(sdk, name, "wc -l < /data/lines") == lines
        sh(box, f"until [ $(wc -l < /data/lines) -gt {lines.strip()} ]; do usleep 20000; done")


def test_the_top_folder_keeps_its_mode(sdk, name):
    run(sdk, "chmod 710 /data", mount(name))
    assert run(sdk, "stat -c %a /data", mount(name)) == "710\n"


def test_a_failed_job_saves_but_an_attempt_that_is_retried_and_a_cancelled_job_do_not(sdk, name):
    failed = sdk.run("echo $SANDFLEET_ATTEMPT >> /data/log; false", **SMALL, retries=1, volumes=mount(name))
    assert (failed.state, failed.attempts) == ("failed", 2)
    job = sdk.submit("echo cancelled >> /data/log; echo written; sleep 600", **SMALL, volumes=mount(name))
    next(chunk for chunk in job.logs(follow=True) if chunk.stream == "stdout")
    job.cancel()
    job.wait()
    assert read(sdk, name, "cat /data/log; ! touch /data/new 2>/dev/null") == "2\n"


@pytest.mark.full
def test_forks_and_stages_get_copies_that_are_never_saved(sdk, name):
    with sdk.sandbox(**AWAKE, volumes=mount(name)) as box:
        sh(box, "echo parent > /data/f")
        [child] = box.fork(1)
        with child:
            assert sh(child, "echo child >> /data/f; cat /data/f") == "parent\nchild\n"
            child.freeze()
    build = sdk.run("echo build >> /data/f", **SMALL, after="freeze", volumes=mount(name))
    assert run(sdk, "echo stage >> /data/f; cat /data/f", [], from_=build.id) == "parent\nbuild\nstage\n"
    run(sdk, "echo later >> /data/f", mount(name))
    for disk_only in (False, True):
        both = run(
            sdk, "cat /data/f /now/f", mount(name, "read_only", "/now"), from_=build.id, disk_only=disk_only
        )
        assert both.split() == ["parent", "build", "parent", "build", "later"]


def test_a_cache_is_saved_by_success_and_a_new_key_starts_from_its_fallback(sdk, name):
    def cache(key, **more):
        return mount(f"{name}-{key}", "cache", "~/.cache/tool", fallback=f"{name}-", **more)

    show = "cat ~/.cache/tool/* 2>/dev/null; true"
    assert sdk.run("echo failed > ~/.cache/tool/a; false", **SMALL, volumes=cache("old")).state == "failed"
    assert run(sdk, f"{show}; echo old > ~/.cache/tool/a", cache("old")) == ""
    assert run(sdk, f"{show}; echo unsaved > ~/.cache/tool/a", cache("new", save=False)) == "old\n"
    assert run(sdk, show, cache("new")) == "old\n"
    assert read(sdk, f"{name}-new") == "old\n"
    with pytest.raises(Conflict, match="is a cache"):
        sdk.submit("true", **SMALL, volumes=mount(f"{name}-new"))


def test_inputs_artifacts_and_other_volumes_can_lie_in_a_volume_of_any_user(sdk, name, tmp_path):
    (tmp_path / "fixed").write_text("fixed\n")
    volumes = mount(f"{name}-inner", path="inner") + mount(name, path=".")
    inputs = [{"source": tmp_path / "fixed", "path": "fixed", "read_only": True}]
    fields = {
        "cwd": "/data",
        "user": "1000",
        "files": {"given": "given\n"},
        "inputs": inputs,
        "artifacts": "out",
    }
    result = sdk.run("cat fixed given | tee out > inner/copy", **SMALL, **fields, volumes=volumes)
    assert (result.state, [each.size for each in result.artifacts]) == ("succeeded", [12]), result.reason
    assert read(sdk, name, "cd /data; find . -type f -size +0 | sort").split() == ["./given", "./out"]
    assert read(sdk, f"{name}-inner") == "fixed\ngiven\n"


def test_a_volume_that_cannot_be_saved_fails_its_job_and_stays_as_it_was(sdk, name):
    run(sdk, "echo before > /data/f", mount(name))
    deep = "d=$(printf %0200d 0); mkdir t; for i in $(seq 21); do mkdir -p x/$d; mv t x/$d; mv x t; done"
    result = sdk.run(f"cd /data; echo after > f; {deep}", **SMALL, volumes=mount(name))
    assert result.state == "failed"
    assert f"the volume {name} was not saved" in result.reason
    assert read(sdk, name) == "before\n"


def test_a_secret_keeps_a_cache_from_being_saved_and_stays_masked_in_a_volume(sdk, name):
    sdk.set_secret(secret := name.upper(), value := secrets.token_hex(12))
    volumes = mount(name) + mount(f"{name}-cache", "cache", "/cache")
    run(sdk, f"echo ${secret} | tee /cache/f > /data/f", volumes, secrets=[secret])
    run(sdk, "echo more > /data/g", mount(name))
    shown = run(sdk, "wc -c < /data/f; cat /data/f; ls /cache", volumes)
    assert value not in shown
    assert shown.split() == ["25", "***"]
