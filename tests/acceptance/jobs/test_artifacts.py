"""Artifacts, from a real guest through the object store into a local folder."""

import hashlib
import os
import stat

from tests.support.cluster import SMALL, SMALL_FLAGS


def test_modes_links_and_empty_folders_are_kept_and_a_fifo_is_listed_as_skipped(sdk, tmp_path):
    script = """set -e; mkdir -p out/empty; cd out
        printf '#!/bin/sh\\n' > tool; chmod 4755 tool
        ln -s tool link; ln -s nowhere dangling; mkfifo pipe"""
    job = sdk.submit(script, artifacts=["out"], **SMALL)
    assert [(skipped.path, skipped.reason) for skipped in job.wait().skipped_artifacts] == [
        ("out/pipe", "it is a FIFO")
    ]
    job.download(tmp_path)
    out = tmp_path / "out"
    assert sorted(os.listdir(out)) == ["dangling", "empty", "link", "tool"]
    assert stat.S_IMODE((out / "tool").stat().st_mode) == 0o755
    assert (os.readlink(out / "link"), os.readlink(out / "dangling")) == ("tool", "nowhere")
    assert os.listdir(out / "empty") == []


def test_a_link_out_of_the_target_is_neither_read_nor_written_through(embedded, sdk, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "private").write_text("ours")
    script = f"ln -s /etc/passwd passwd; ln -s {outside}/private file; ln -s {outside} folder"
    links = sdk.submit(script, artifacts=["*"], **SMALL)
    over_file = sdk.submit("echo theirs > file", artifacts=["file"], **SMALL)
    into_folder = sdk.submit("mkdir folder; echo theirs > folder/new", artifacts=["folder/*"], **SMALL)

    assert {(found.kind, found.size, found.uri) for found in links.wait().artifacts} == {("link", 0, None)}
    listed = embedded.cli("artifacts", links.id, "--out", target := tmp_path / "target", check=True)
    assert (os.listdir(target), b"'passwd': it is a link to '/etc/passwd'" in listed.stderr) == ([], True)
    embedded.cli("artifacts", links.id, "--out", target, "--outside-links", check=True)
    assert os.readlink(target / "passwd") == "/etc/passwd"
    over_file.wait()
    over_file.download(target)
    assert (target / "file").read_text() == "theirs\n"
    into_folder.wait()
    refused = embedded.cli("artifacts", into_folder.id, "--out", target)
    assert (refused.returncode, b"links are never followed" in refused.stderr) == (125, True)
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"private": "ours"}


def test_globs_are_collected_after_a_failure_with_their_size_and_hash(sdk, tmp_path):
    data, name = os.urandom(1_500_000), "a/b/ü 100% #1?.bin"
    files = {name: data, "a/other.txt": ""}
    job = sdk.submit("exit 3", files=files, artifacts=["**/*.bin"], **SMALL)
    result = job.wait()
    (artifact,) = result.artifacts
    assert (result.state, artifact.path, artifact.size) == ("failed", name, len(data))
    assert artifact.sha256 == hashlib.sha256(data).hexdigest()
    assert artifact.uri.startswith("file://")
    job.download(tmp_path)
    assert (tmp_path / name).read_bytes() == data


def test_run_names_a_pattern_that_matches_nothing_and_how_to_fetch_the_rest(embedded, tmp_path):
    flags = ["--artifact", "kept", "--artifact", "typo.*"]
    done = embedded.cli("run", *SMALL_FLAGS, *flags, "-c", "echo $SANDFLEET_JOB_ID | tee kept", check=True)
    job_id = done.stdout.decode().strip()
    assert b"typo.*: nothing matches" in done.stderr
    assert f"sandfleet artifacts {job_id} --out".encode() in done.stderr
    assert [found["path"] for found in embedded.json("artifacts", job_id, "--out", tmp_path)] == ["kept"]
    assert (tmp_path / "kept").read_bytes() == done.stdout
