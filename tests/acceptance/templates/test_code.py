"""What the template `code` offers in a VM of the default size, and that its first version still runs."""

import io
import tarfile

import pytest

from tests.support.processes import scaled
from tests.support.templates import template

HELLO_C = '#include <stdio.h>\nint main(void) { printf("%d\\n", 6 * 7); }\n'
HELLO_CPP = "#include <iostream>\n#include <vector>\nint main() { std::cout << std::vector{6, 7}.size(); }\n"
EXTENSION = {
    "answer.c": """\
#include <Python.h>
static PyObject *get(PyObject *self, PyObject *none) { return PyLong_FromLong(42); }
static PyMethodDef methods[] = {{"get", get, METH_NOARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "answer", NULL, -1, methods};
PyMODINIT_FUNC PyInit_answer(void) { return PyModule_Create(&module); }
""",
    "setup.py": """\
from setuptools import Extension, setup
setup(name="answer", version="1.0", ext_modules=[Extension("answer", ["answer.c"])])
""",
    "pyproject.toml": '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n',
}
ADDON = {
    "addon.c": """\
#include <node_api.h>
NAPI_MODULE_INIT() { napi_value answer; napi_create_int32(env, 42, &answer); return answer; }
""",
    "binding.gyp": '{"targets": [{"target_name": "addon", "sources": ["addon.c"]}]}',
    "package.json": '{"name": "addon", "version": "1.0.0", "main": "build/Release/addon.node"}',
}
# Makes NAME-VERSION.whl of an empty module.
MAKE_WHEEL = """
import sys, zipfile
name, version = sys.argv[1:]
with zipfile.ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as wheel:
    wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
    info = f"{name}-{version}.dist-info"
    wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n")
    wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
    wheel.writestr(f"{info}/RECORD", "")
"""
SERVE_HTTPS = """
import http.server, ssl
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 8443), http.server.SimpleHTTPRequestHandler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""
VERSIONS = ". /etc/os-release; echo $VERSION_ID $(python3 -V | cut -d. -f1,2) $(node -v | cut -d. -f1)"


@pytest.fixture(scope="module")
def box(cluster):
    with cluster.client() as fleet, fleet.sandbox(idle_timeout="1h") as box:
        yield box


def shell(box, command, files=None, **options):
    """The output of a command that must succeed, in a new folder with these files."""
    folder = box.exec(["mktemp", "-d"], **options).stdout.decode().strip()
    for name, content in (files or {}).items():
        box.write(f"{folder}/{name}", content, **options)
    done = box.exec(["sh", "-ec", command], cwd=folder, timeout=scaled(600), **options)
    assert done.exit_code == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode().strip()


def test_the_libraries_that_source_packages_most_often_need_have_their_headers(box):
    assert shell(box, "pkg-config --libs libffi libssl zlib").split() == ["-lffi", "-lssl", "-lz"]


def test_the_default_is_debian_13_with_its_python_and_node(box):
    assert box.status().template == "code@2"
    assert shell(box, VERSIONS) == "13 Python 3.13 v20"


def test_no_stubs_hide_the_types_of_a_library_that_a_job_installs(box):
    names = shell(box, "ls /usr/lib/python3/dist-packages").split()
    assert "IPython" in names
    assert [name for name in names if name.endswith("-stubs") or name.startswith("types_")] == []


def test_make_builds_a_c_file(box):
    assert shell(box, "make -s hello; ./hello", {"hello.c": HELLO_C}, user="user") == "42"


@pytest.mark.full
def test_make_builds_a_cpp_file(box):
    assert shell(box, "make -s hello; ./hello", {"hello.cc": HELLO_CPP}) == "2"


@pytest.mark.full
def test_pip_builds_and_installs_a_source_package(box):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, text in EXTENSION.items():
            member = tarfile.TarInfo(f"answer-1.0/{name}")
            member.size, member.mtime = len(text), 10**9
            archive.addfile(member, io.BytesIO(text.encode()))
    command = """pip install -q --no-index --find-links /usr/share/python-wheels answer-1.0.tar.gz
        python -c 'import answer; print(answer.get())'"""
    assert shell(box, command, {"answer-1.0.tar.gz": packed.getvalue()}) == "42"


@pytest.mark.full
def test_npm_builds_an_addon_with_no_download(box):
    assert shell(box, "npm install --offline >&2; node -p \"require('.')\"", ADDON, user="user") == "42"


def test_the_plain_user_has_sudo_and_nobody_has_not(box):
    assert shell(box, "id -u; echo $HOME; sudo id -u 2>&1", user="user").split() == [
        "1000",
        "/home/user",
        "0",
    ]
    refused = box.exec("sudo -n id -u", user="nobody")
    assert (refused.exit_code, refused.stdout) == (1, b"")


@pytest.mark.full
def test_pip_installs_over_a_package_of_debians(box):
    command = """python pack.py packaging 999; pip install -q --no-index packaging-999-*.whl
        python -c 'import packaging; print(packaging.__version__)'
        rm -r /usr/local/lib/python3*/dist-packages/packaging*
        dpkg --verify python3-packaging | grep -v /doc/ || :"""
    assert shell(box, command, {"pack.py": MAKE_WHEEL}) == "999"


@pytest.mark.full
def test_that_holds_for_what_apt_installs_later_and_ends_with_its_removal(box):
    command = """python pack.py later 1; python pack.py later 2
        mkdir -p deb/DEBIAN deb/usr/lib/python3/dist-packages; cp control deb/DEBIAN
        unzip -q later-1-*.whl -x '*/RECORD' -d deb/usr/lib/python3/dist-packages
        dpkg-deb --build deb later.deb >&2; apt-get install -y ./later.deb >&2
        pip install -q --no-index later-2-*.whl; python -c 'import later; print(later.__version__)'
        apt-get remove -y python3-later >&2; find /usr/lib/python3/dist-packages -name 'later*'"""
    control = "Package: python3-later\nVersion: 1\nArchitecture: all\nMaintainer: a@b.test\nDescription: a\n"
    assert shell(box, command, {"pack.py": MAKE_WHEEL, "control": control}) == "2"


def test_uv_uses_the_machines_python_with_or_without_a_venv(box):
    command = """python pack.py tiny 1; uv venv -q; readlink -f .venv/bin/python; rm -r .venv
        uv pip install --system --no-index tiny-1-*.whl 2>&1 | grep -i -e warning -e '+ tiny' | cut -d= -f1"""
    assert shell(box, command, {"pack.py": MAKE_WHEEL}).split() == ["/usr/bin/python3.13", "+", "tiny"]


@pytest.mark.full
def test_uv_trusts_the_machines_authorities_with_no_variable(box):
    command = """python pack.py tiny 1; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -subj /CN=authority.test -keyout ca.key -out ca.pem
        openssl req -x509 $key -subj /CN=server.test -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
        python serve.py > /dev/null 2>&1 &
        trap "kill $!" EXIT
        url=https://127.0.0.1:8443/tiny-1-py3-none-any.whl
        curl -fsk --retry 30 --retry-connrefused -o /dev/null $url
        fetch() { env -i PATH=$PATH uv pip install -q --no-index --no-cache --target got $url; }
        fetch 2>&1 | grep -o UnknownIssuer | head -1
        cat ca.pem >> /etc/ssl/certs/ca-certificates.crt; fetch; ls got/tiny"""
    files = {"pack.py": MAKE_WHEEL, "serve.py": SERVE_HTTPS}
    assert shell(box, command, files).split() == ["UnknownIssuer", "__init__.py"]


def test_locales_and_time_zones_work(box):
    command = """for name in $LANG en_US.UTF-8; do LC_ALL=$name locale charmap 2>&1; done
        TZ=Asia/Tokyo date -d @0 +%H; getent services https"""
    assert shell(box, command).split() == ["UTF-8", "UTF-8", "09", "https", "443/tcp"]


@pytest.mark.full
def test_the_first_version_runs_jobs_snapshots_and_builds(cluster, fleet):
    first = b"12 Python 3.11 v18\n"
    parent = fleet.submit(
        f"({VERSIONS}) | tee seen; ! command -v cc sudo uv", template="code@1", after="freeze"
    )
    assert (parent.wait().state, parent.wait().stdout) == ("succeeded", first)
    child = fleet.run(f"cat seen; {VERSIONS}", from_=parent.id, template="code")
    assert (child.template, child.stdout) == ("code@1", first * 2)
    template(cluster, "build", "older", "--base", "code@1", "--run", "touch /built", "--offline")
    assert fleet.template("older").sources == {"code@1": "code@1"}
    assert fleet.run(f"test -e /built && {VERSIONS}", template="older").stdout == first
