"""What the template `e2b-code` has beyond `data`: the libraries and languages of E2B's code interpreter."""

import zipfile
from importlib.resources import files
from pathlib import Path

from sandfleet_templates.stock import E2B_EXTENSION
from sandfleet_templates.stock.wheels import PinnedWheel
from sandfleet_templates.tree import Tree

PACKAGES = (
    *("python3-aiohttp", "python3-bs4", "python3-docx", "python3-openpyxl", "python3-pil", "python3-plotly"),
    *("python3-pydantic", "python3-pytest", "python3-requests", "python3-seaborn", "python3-sklearn"),
    *("python3-sympy", "python3-xlrd", "esbuild", "openjdk-21-jdk-headless", "r-base-core"),
)
CHARTS = PinnedWheel(
    "e2b-charts", "1.1.0", "0581d39cb1410e2a103f07a1d9a614dd5852aba42767cd498f4ea6c0930f2cd9"
)
_MODULES = "usr/local/lib/python3.13/dist-packages"

# With the compiler's classes in the JVM's shared archive, a Java kernel starts in two thirds of the time.
# The rest is what the template `e2b` changes.
SCRIPT = r"""
(
    cd "$(mktemp -d)"
    jdk=/usr/lib/jvm/java-21-openjdk-amd64
    export LD_LIBRARY_PATH=$jdk/lib  # without /proc, its programs do not find that
    printf '%s\n' 'import java.util.*;' 'int x = 1;' 'System.out.println(List.of(x))' '"a" + x' /exit > a.jsh
    $jdk/bin/jshell -J-XX:DumpLoadedClassList=a.list -J-Djava.util.prefs.userRoot=. --execution local -s a.jsh
    echo 'class A { public static void main(String[] all) { for (var each : all) {} } }' > A.java
    $jdk/bin/java -XX:DumpLoadedClassList=b.list A.java
    sed '/^#/d; s/ id: .*//' a.list b.list $jdk/lib/classlist | sort -u > classes
    $jdk/bin/java -Xshare:dump -XX:SharedClassListFile=classes
) > /dev/null
find /usr/local -type d -exec chown user:user {} +
chmod 755 /home/user
"""


def install(charts: Path, tree: Tree) -> None:
    """Without its metadata, which asks for later patch releases than Debian's and so would upset pip."""
    with zipfile.ZipFile(charts) as archive:
        for name in archive.namelist():
            if name.endswith(".py"):
                tree.write(f"{_MODULES}/{name}", archive.read(name))
            elif Path(name).parent.name == "licenses":
                tree.write(f"usr/local/share/doc/{CHARTS.name}/{Path(name).name}", archive.read(name))
    tree.write(f"{_MODULES}/{E2B_EXTENSION}.py", (files(__package__) / "e2b_results.py").read_bytes())
