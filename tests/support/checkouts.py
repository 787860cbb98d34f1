"""Small git repositories."""

import os
import subprocess

ISOLATED = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def git(folder, *arguments):
    settings = [
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.test",
        "-c",
        "protocol.file.allow=always",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(
        ["git", *settings, "-C", folder, *arguments], env=env | ISOLATED, check=True, capture_output=True
    )
    return os.fsdecode(done.stdout)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def repository(folder, files):
    """Commits all of `files`, even those that git would ignore."""
    write(folder, files)
    git(folder, "init")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-m", "Start")
    return folder
