"""How to run each example in the first release's docs, and what it must print.

In a script, `<<N>>` stands for the page's block of code number N, unchanged, and `<<N:L>>` for its line L.
The rest is what a reader would have at hand. Each script starts in a git working tree with `FILES`.
"""

FILES = {
    ".gitignore": "out/\n",
    "test_it.py": "import unittest\nclass It(unittest.TestCase):\n    def test_it(self): pass\n",
    "Makefile": "all:\n\techo made > made\ntest:\n\tcat made\n",
    "Dockerfile": "FROM base\nWORKDIR /app\nCOPY main .\n",
    "main": '#!/bin/sh\necho "main: $GREETING $PRICE $DEBUG"\n',
    "migrate": '#!/bin/sh\necho "password of ${#DB_PASSWORD}"\n',
    "flaky.sh": "#!/bin/sh\necho evidence > clue; exit 1\n",
    "password.txt": "a password\n",
    "key.txt": "a key for the api\n",
    "src/a": "a source\n",
    "data.bin": "12345",
}


def file(name, number):
    return f"cat > {name} <<'BLOCK'\n<<{number}>>\nBLOCK\n"


def python(number):
    return file("example.py", number) + "echo | python example.py\n"


# Some examples run a program of the reader's, which would be in the reader's template.
_WITH_PROGRAMS = """
sandfleet() {
    case $1 in run | submit) set -- "$1" --input .:. "${@:2}" ;; esac
    command sandfleet "$@"
}
"""
_HOLD = """
token() { sandfleet token create --tenant evals --role "$1"; }
submitter=$(token submit) approver=$(token approve)
SANDFLEET_TOKEN=$(token admin) sandfleet secret set CI_DEPLOY < key.txt
export SANDFLEET_TOKEN=$submitter
id=$(sandfleet submit --secret CI_DEPLOY --label data=customer --artifact '*' -- python3 -c 'open("a", "w")')
export SANDFLEET_TOKEN=$approver
"""
_GOVERN = f"""{file("policy.yaml", 1)}<<0>>{_HOLD}
<<2:0>>\n<<2:1>>\n<<2:2>>
sandfleet wait $id
<<2:3>>\n<<3>>
"""
_COPY = """
box=$(sandfleet sandbox create -t base)
sandfleet sandbox exec $box -- sh -c 'echo a report > report.xml'
<<2:0>>\n<<2:1>>
cat report.xml; sandfleet sandbox exec $box -- cat /workspace/src/a
id=$box
<<3>>
sandfleet sandbox destroy $id
"""
_TOKENS = "<<3:0>>\n<<3:1>>\n<<3:2>>\n<<3:3>>"
_READ_SETTINGS = "from sandfleet_store.runtime.settings import Settings; print(Settings.load().store_url)"
_STAGES = "<<0>>\n<<1>>"

# By page and name: the script, and texts in its output.
ON_A_SERVER = {
    ("README.md", "commands"): (
        "<<1>>\ncat out/report.txt\nsandfleet run -t rich -- python3 -m rich",
        "42",
        "27 words",
        "rich 1.0",
    ),
    ("README.md", "python"): (python(2), "succeeded b'42\\n'\nb'42\\n'"),
    ("docs/batches.md", "batch"): ("<<0>>\njq -c .pass_at summary.json", "exit code 1", '{"1":0.5,"2":0.5}'),
    ("docs/batches.md", "python"): (python(1), "1 succeeded\n2 succeeded\n3 failed"),
    ("docs/ci.md", "stages"): (_STAGES, "OK\n", "Ran 1 test"),
    ("docs/cli.md", "run"): ("<<0>>", "42\n24\nHELLO\n", "hi\n"),
    ("docs/deploy.md", "tenants"): (_TOKENS, "nightly"),
    ("docs/governance.md", "approvals"): (_GOVERN, "CI_DEPLOY", "ticket 4711"),
    ("docs/http.md", "curl"): ("<<0>>\n<<1>>\n<<2>>\n<<3>>", '"stdout": "hello\\n"', "from the project"),
    ("docs/inspect.md", "eval"): ("<<0:1>>", "accuracy"),
    ("docs/inspect.md", "config"): (python(2) + "<<3:0>>\necho cleaned", "cleaned"),
    ("docs/jobs.md", "python"): (python(0) + "cat out/answer", "succeeded 0 b'42\\n'\n42"),
    ("docs/jobs.md", "job file"): (
        file("examples/own.yaml", 2) + "<<1>>\nsandfleet run -f examples/own.yaml",
        "Hello from Linux",
    ),
    ("docs/jobs.md", "variables"): (_WITH_PROGRAMS + file(".env", 4) + "<<3>>", "main: two words $5 1"),
    ("docs/jobs.md", "stages"): ("<<5>>", "cat made\nmade"),
    ("docs/network.md", "allow"): (
        _WITH_PROGRAMS
        + file("job.yaml", 1)
        + "<<0>>\nsandfleet run -f job.yaml -- curl -sS https://api.example.test/headers",
        "main:",
        "curl/",
    ),
    ("docs/packages.md", "install"): (
        "<<0:0>>\n" + file("policy.yaml", 1) + "sandfleet tenant set picky --policy policy.yaml",
        "rich 1.0",
    ),
    ("docs/python.md", "job"): (python(0), "succeeded 0 b'3\\n'", "out/count"),
    ("docs/python.md", "map"): (python(1), "{'n': '3'}"),
    ("docs/python.md", "asyncio"): (python(2), "[b'a\\n', b'b\\n']"),
    ("docs/sandboxes.md", "python"): (python(0), "b'hello'", "open http://", "index.html"),
    ("docs/sandboxes.md", "shell"): (_WITH_PROGRAMS + "<<1:0>>\necho 'cat clue; exit' | <<1:1>>", "evidence"),
    ("docs/sandboxes.md", "files"): (_COPY, "a report\na source", '"count"'),
    ("docs/secrets.md", "delivered"): (_WITH_PROGRAMS + "<<0>>", "password of 10"),
    ("docs/secrets.md", "brokered"): ("<<1>>", "127."),
    ("docs/secrets.md", "minted"): (
        "sandfleet tenant set evals\n<<3>>\nsandfleet secret list --tenant evals",
        "REGISTRY_TOKEN",
    ),
    ("docs/templates.md", "build"): ("<<0:1>>\n<<0:2>>\n<<0:3>>", "main:"),
}

# These start and stop a fleet themselves.
ON_AN_EMBEDDED_FLEET = {
    ("docs/backends.md", "service"): (
        "trap 'kill $(jobs -p) || true' EXIT\n<<0>>\n<<1>>\n<<2>>",
        '"stdout":"42\\n"',
        "belongs to job",
    ),
    ("docs/cli.md", "embedded"): ("<<1>>", "down"),
    ("docs/settings.md", "file"): (
        file("settings.toml", 0) + f"SANDFLEET_CONFIG=settings.toml python -c '{_READ_SETTINGS}'",
        "s3://sandfleet/production",
    ),
}

# Blocks that no script uses, and why. Single lines are left out where they need Debian's signed mirror, a
# container registry or a person.
LEFT_OUT = {
    "README.md": {0: "it installs a host, and runs these tests"},
    "docs/backends.md": dict.fromkeys((3, 4), "a part of the service, which runs"),
    "docs/ci.md": {2: "it needs GitHub's runner"},
    "docs/dashboard.md": {0: "it opens a browser, and runs until Ctrl-C"},
    "docs/deploy.md": dict.fromkeys(
        (0, 1, 2, 4, 5, 6, 7), "it installs or configures a host, Redis or Prometheus"
    ),
    "docs/firecracker.md": {0: "it installs a host"},
    "docs/http.md": {4: "a part of the backend's service, which runs", 5: "it is output"},
    "docs/inspect.md": {1: "it needs a Dockerfile and a secret of the reader's"},
    "docs/secrets.md": {2: "it names a program of the reader's"},
    "docs/stock.md": dict.fromkeys((0, 1), "it needs the template `desktop`, which takes long to build"),
    "docs/templates.md": {1: "it needs images of the reader's"},
}
