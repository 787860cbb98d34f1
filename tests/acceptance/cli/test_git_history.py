"""`--git-history` in real VMs."""

import pytest

from tests.support.checkouts import git, repository, write
from tests.support.cluster import SMALL_FLAGS
from tests.support.s3 import TOOLS

WHEELS = TOOLS.parent / "scm-wheels"
PYPROJECT = """
[build-system]
requires = ["setuptools", "setuptools-scm"]
build-backend = "setuptools.build_meta"
[project]
name = "app"
dynamic = ["version"]
[tool.setuptools_scm]
"""
LOOK = "git status -sb; git describe --dirty; git tag; git log --format=%H"


def on_runner(folder):
    return "".join(git(folder, *command.split()[1:]) for command in LOOK.split(";"))


@pytest.mark.full
def test_any_user_has_the_repository_and_a_later_checkout_replaces_it(embedded, tmp_path):
    folder, id_file = repository(tmp_path / "project", {"a": "1"}), tmp_path / "id"
    git(folder, "tag", "-am", "First", "v1")

    def stage(script, *flags):
        done = embedded.cli(
            "run", "--checkout", ".", *flags, "-c", f"set -e; {script}", cwd=folder, check=True
        )
        return done.stdout.decode()

    meddle = """
        git -c user.name=A -c user.email=a@example.test commit -q --allow-empty -m Guest
        git gc -q; git tag guests; touch .git/hooks/pre-commit .git/index.lock
    """
    flags = "--git-history", "all", "--memory", "256M", "--after", "freeze", "--id-file", id_file
    found = stage(f"setpriv --reuid nobody env HOME=/ sh -ec '{LOOK}'; {meddle}", *flags)
    assert found == on_runner(folder)

    git(folder, "commit", "--amend", "-m", "Rewritten")
    git(folder, "tag", "-d", "v1")
    git(folder, "tag", "-am", "Second", "v2")
    write(folder, {"a": "2", "new": ""})
    later = "--from", id_file.read_text().strip()
    check = "git fsck; ls .git/hooks; git add new"
    assert stage(f"{LOOK}; {check}", *later, "--git-history", "5") == on_runner(folder)
    assert stage("git log 2>&1 || true", *later).startswith("fatal: not a git repository")


@pytest.mark.full
def test_a_job_file_gives_a_read_only_checkout_its_history(embedded, tmp_path):
    folder = repository(tmp_path / "project", {"a": "1"})
    git(folder, "tag", "-am", "First", "v1")
    write(tmp_path, {"job.yaml": "inputs: [{source: project, checkout: yes, read_only: yes, history: 1}]"})
    flags = "-f", tmp_path / "job.yaml", "--user", "nobody"
    done = embedded.cli("run", *flags, "-c", f"cd project; {LOOK}", check=True)
    assert done.stdout.decode() == on_runner(folder)


def test_the_flag_needs_a_checkout(embedded):
    done = embedded.cli("run", *SMALL_FLAGS, "--git-history", "1", "true")
    assert (done.returncode, b"--git-history needs a checkout" in done.stderr) == (125, True)


@pytest.mark.full
@pytest.mark.skipif(not WHEELS.exists(), reason="needs setuptools-scm's wheels, which infra/test downloads")
def test_a_package_built_with_setuptools_scm_gets_its_tags_version(embedded, tmp_path):
    folder = repository(tmp_path, {"pyproject.toml": PYPROJECT, "app.py": ""})
    git(folder, "commit", "--allow-empty", "-m", "Release")
    git(folder, "tag", "-am", "Release", "v1.2.3")
    flags = "--checkout", ".", "--git-history", "1", "--input", f"{WHEELS}:/wheels", "--user", "user"
    script = "uv build -q --wheel --no-index --find-links /wheels && ls dist"
    done = embedded.cli("run", *flags, "-c", script, cwd=folder, check=True)
    assert done.stdout == b"app-1.2.3-py3-none-any.whl\n"
