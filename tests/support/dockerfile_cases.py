"""Small Dockerfiles that buildah and Sandfleet both build, with the context that they share."""

import gzip
import hashlib
import lzma
import os
import tarfile
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.tars import file, folder, link, tar

BASE = "busybox-base"
ABSENT = None
FILE = "-rw-r--r-- 0:0"
SECRET = "an-access-token"
PACKED = tar(
    folder("top", mode=0o750, uid=7, gid=8),
    file("top/inside", b"packed", uid=7, gid=8, mode=0o640),
    file("top/twin", type=tarfile.LNKTYPE, linkname="top/inside", uid=7, gid=8, mode=0o640),
    link("top/pointer", "inside"),
).getvalue()
DOWNLOAD = b"from the web\n"


class Difference(NamedTuple):
    """Where BuildKit does not do as buildah does: the reason, and its values by path or setting."""

    why: str
    values: dict


@dataclass(frozen=True)
class Case:
    text: str
    differences: tuple[Difference, ...] = ()
    args: dict = field(default_factory=dict)
    target: str | None = None
    ignore: dict = field(default_factory=dict)  # the content of ignore files, by name

    def write(self, context):
        plain = ["a.txt", "b.txt", "c.md", "with space", ".hidden", "src/main.c", "src/notes.md"]
        plain += ["src/lib/util.c", "src/lib/deep/x.c", "other/main.c", "[odd].txt"]
        contents = {name: name.encode() for name in plain} | {"run.sh": b"#!/bin/sh\n", "t.tar": PACKED}
        contents |= {"t.tgz": gzip.compress(PACKED), "t.txz": lzma.compress(PACKED)}
        contents |= {"not-a-tar.gz": gzip.compress(b"text"), "Dockerfile": self.text.encode(), **self.ignore}
        for name, content in contents.items():
            (context / name).parent.mkdir(parents=True, exist_ok=True)
            (context / name).write_bytes(content)
            (context / name).chmod(0o755 if name == "run.sh" else 0o644)
        (context / "src/empty").mkdir()
        for path in filter(lambda path: path.is_dir(), context.rglob("*")):
            path.chmod(0o750 if path.name == "lib" else 0o755)
        (context / "to-file").symlink_to("a.txt")
        (context / "to-folder").symlink_to("src/lib")
        (context / "src/dangling").symlink_to("/nowhere")
        os.link(context / "src/main.c", context / "src/same.c")
        os.chown(context / "b.txt", 123, 456)
        return context

    @property
    def flags(self):
        return [f"--build-arg={name}={value}" for name, value in self.args.items()] + [
            f"--target={self.target}"
        ] * bool(self.target)


WITHOUT_VM = {
    "settings": Case(
        rf"""FROM {BASE}
MAINTAINER A Person <a@example.test>
ENV A=1 B="two words" C=three\ words D='$A' E=
ENV OLD_FORM  the "rest" of the line
ENV A=2 SEES_OLD=$A
LABEL "com.example.a b"="c d" version=$A
LABEL old form
EXPOSE 80 53/udp 8000-8002
VOLUME /opt
VOLUME ["/tmp", "/run"]
STOPSIGNAL SIGQUIT
HEALTHCHECK --interval=1m30s --timeout=500ms --start-period=5s --start-interval=2s --retries=4 CMD wget -q "x"
USER app:staff
WORKDIR /opt
SHELL ["/bin/ash", "-ec"]
CMD ["one", "two"]
ENTRYPOINT ["serve", "$A"]
ONBUILD LABEL later="$A"
""",
        (
            Difference(
                "dispatchExpose lists each port of a range",
                {"ports": ["53/udp", "80/tcp", "8000/tcp", "8001/tcp", "8002/tcp"]},
            ),
        ),
    ),
    "shell forms": Case(f"""FROM {BASE}
HEALTHCHECK CMD ["check", "a b"]
ENTRYPOINT serve "$A"  'b'
CMD [not json]
STOPSIGNAL 9
"""),
    "entrypoint discards the base's cmd": Case(f'FROM {BASE}\nENTRYPOINT ["x"]\nHEALTHCHECK NONE\n'),
    "variables": Case(
        rf"""ARG OUTER=outer IMAGE={BASE}
ARG UNDECLARED=unseen
FROM --platform=$BUILDPLATFORM ${{IMAGE}}
ARG OUTER
ARG GIVEN=default EMPTY=
ARG TARGETOS TARGETARCH TARGETPLATFORM
ENV A=$OUTER-${{GIVEN}}-$UNDECLARED-$INHERITED
ENV B=${{UNSET:-x}}${{EMPTY:-y}}${{GIVEN:+z}}${{UNSET:+no}}${{UNSET:-${{OUTER}}}}
ENV C=\$A D="\$A \" \n" E=$TARGETOS/$TARGETARCH:$TARGETPLATFORM
WORKDIR /$OUTER
COPY ${{SOURCE:-a.txt}} $GIVEN
""",
        args={"GIVEN": "given"},
    ),
    "patterns in variables": Case(f"""FROM {BASE}
ENV V=a.b.c.tar.gz
ENV A=${{V#*.}} B=${{V##*.}} C=${{V%.*}} D=${{V%%.*}} E=${{V#?.b}}
"""),
    "arguments": Case(
        f"""FROM {BASE} AS first
ARG A=1 B=$A
ARG INHERITED=from-arg
LABEL b=$B inherited=$INHERITED
ARG LATER=arg
ENV LATER=env
LABEL later=$LATER
FROM first
LABEL child=$A-$INHERITED
""",
        (
            Difference(
                "dispatchArg sets each variable at once, over one that an earlier ENV has set",
                {
                    "labels": {
                        "base": "1",
                        "b": "1",
                        "inherited": "from-arg",
                        "later": "env",
                        "child": "1-from-base",
                    }
                },
            ),
        ),
    ),
    "lines": Case(f"""# syntax=docker/dockerfile:1
# check=skip=all

  from --platform=linux/x86_64 {BASE}
env A=one\\
# a comment

two \\ \t
    B=three
LABEL hash=a#b
"""),
    "escape directive": Case(
        f"""# escape=`
FROM {BASE}
ENV A=c:\\path `
    B=two` words
""",
        (
            Difference(
                "The directive sets the escape character within words too, not only at the ends of lines",
                {"env": {"PATH": "/usr/bin", "INHERITED": "from-base", "A": "c:\\path", "B": "two words"}},
            ),
        ),
    ),
    "copy": Case(f"""FROM {BASE}
COPY a.txt /renamed
COPY a.txt b.txt /made/deep/
COPY a.txt /opt
COPY ["with space", "/spaced/"]
COPY src /tree
COPY src/lib other /merged/
COPY *.txt ?.md /wild/
COPY [[]odd].txt [a-b].tx[^x] /classes/
COPY s*/l* /folders/
COPY to-file /links/
COPY to-folder /links/folder
COPY run.sh /bin/
COPY ../c.md /above
COPY t.tgz /not-unpacked/
WORKDIR /work
WORKDIR sub
COPY . .
COPY a.txt ../up
"""),
    "owners and modes": Case(
        f"""FROM {BASE}
COPY --chown=app a.txt /a/
COPY --chown=app:staff src /b/c
COPY --chown=55 a.txt /opt/
COPY --chown=55:66 --chmod=4750 run.sh /opt/
COPY --chmod=700 src /opt/
COPY --chmod=750 a.txt /new/folders/
USER app:staff
WORKDIR /home/app/work
COPY a.txt .
""",
        (
            Difference(
                "fsutil's Copy makes missing folders with the mode of an octal --chmod",
                dict.fromkeys(["/new", "/new/folders"], ("drwxr-x--- 0:0", b"")),
            ),
        ),
    ),
    "parents and excludes": Case(
        f"""FROM {BASE}
COPY --parents src/lib/util.c other/*.c /parents/
COPY --parents src/./lib/deep /pivot/
COPY --exclude=*.md --exclude=lib/deep src /excluded/
ADD --exclude=**/*.c src /added/
""",
        (
            Difference(
                "fsutil matches --exclude against paths within the source, not within the context",
                dict.fromkeys(["/excluded/lib/deep", "/excluded/lib/deep/x.c", "/excluded/notes.md"], ABSENT),
            ),
        ),
    ),
    "any depth": Case(
        f"FROM {BASE}\nCOPY --parents src/**/*.c /all/\n",
        (
            Difference(
                "With --parents a source is one copy, within which hard links stay such",
                {"/all/src/same.c": (f"{FILE} = /all/src/main.c", b"src/main.c")},
            ),
        ),
    ),
    "link": Case(f"""FROM {BASE}
COPY --link --chown=5:6 src /linked
COPY --link a.txt /opt/
ADD --link t.tgz /unpacked/
"""),
    "archives": Case(
        f"""FROM {BASE}
ADD t.tar /plain
ADD t.tgz a.txt /gzip/
ADD t.txz /opt
ADD not-a-tar.gz /kept/
ADD src /folder
ADD --chown=app:staff t.tgz /owned/
""",
        (
            Difference(
                "BuildKit's unpack gives every entry the owner of --chown",
                {
                    "/owned/top": ("drwxr-x--- 1000:50", b""),
                    "/owned/top/inside": ("-rw-r----- 1000:50", b"packed"),
                    "/owned/top/twin": ("-rw-r----- 1000:50 = /owned/top/inside", b"packed"),
                    "/owned/top/pointer": ("lrwxrwxrwx 1000:50", b"inside"),
                },
            ),
        ),
    ),
    "here-documents": Case(
        f"""FROM {BASE}
ARG V=value
COPY <<EOF /expanded
$V "$V" '$V'
# no comment

EOF
COPY <<"ONE" <<-TWO /several/
$V
ONE
\t\ttabs
\tTWO
COPY --chmod=755 --chown=app <<EOF /opt/script
#!/bin/sh
EOF
ADD <<EOF /returns
one\r
two\rthree
EOF
""",
        (
            Difference(
                "Here-documents are expanded with SkipProcessQuotes, so single quotes protect nothing",
                {"/expanded": (FILE, b"value \"value\" 'value'\n# no comment\n\n")},
            ),
            Difference(
                "The parser keeps a here-document's bytes as they are",
                {"/returns": (FILE, b"one\r\ntwo\rthree\n")},
            ),
        ),
    ),
    "stages": Case(
        f"""FROM {BASE} AS builder
COPY --chown=9:9 src /out
ENV KEPT=no
FROM not-pulled.example.test/image AS unneeded
RUN false
FROM scratch AS final
WORKDIR /
COPY --from=builder /out /first
COPY --from=0 /out/lib/*.c /second/
COPY --from={BASE} /etc/passwd /bin/busybox /third/
FROM unneeded
""",
        target="final",
    ),
    "onbuild": Case(f"""FROM {BASE} AS tools
COPY a.txt /tool
FROM {BASE} AS parent
ONBUILD ENV TRIGGERED=$INHERITED
ONBUILD COPY b.txt /triggered/
FROM parent AS child
ENV AFTER=$TRIGGERED
FROM child
"""),
    "dockerignore": Case(
        f"FROM {BASE}\nCOPY . /context\n",
        ignore={
            ".dockerignore": b"# comment\n*.txt\n!b.txt\n**/*.md\n/src/lib/\n!src/lib/deep\nt.t??\n.d*\n"
        },
        differences=(
            Difference(
                "A folder that is sent only for an exception beneath it keeps its mode",
                {"/context/src/lib": ("drwxr-x--- 0:0", b"")},
            ),
        ),
    ),
    "a Dockerfile's own ignore file": Case(
        f"FROM {BASE}\nCOPY . /context\n",
        ignore={".dockerignore": b"src\n", "Dockerfile.dockerignore": b"*\n!src\nsrc/*.c\n"},
    ),
}

WITH_VM = {
    "mounts": Case(f"""FROM {BASE} AS tools
COPY --chown=9:9 src /out
FROM {BASE}
WORKDIR /opt
RUN --mount=type=bind,target=/context --mount=source=other,target=one,rw \\
    --mount=from=tools,source=/out/lib,target=/mnt/lib \\
    --mount=type=cache,target=/var/cache/made --mount=type=tmpfs,target=/scratch \\
    --mount=type=tmpfs,target=/context/src/empty \\
    --mount=type=secret,id=token --mount=type=secret,id=absent --mount=type=ssh <<EOF
set -e
cat /context/src/main.c /mnt/lib/util.c > seen
stat -c '%u %a' /mnt/lib/util.c /run/secrets/token >> seen
touch /context/new 2> /dev/null || echo read-only >> seen
echo written >> one/main.c; cat one/main.c >> seen
echo kept > /var/cache/made/file; echo lost > /scratch/file
sha256sum < /run/secrets/token >> seen
ls /run/secrets >> seen; echo "agent: $SSH_AUTH_SOCK" >> seen
EOF
RUN --mount=type=cache,id=/var/cache/made,target=/elsewhere,sharing=locked \\
    --mount=source=a.txt,target=a.txt cat /elsewhere/file a.txt | tee second > /elsewhere/again
"""),
    "run": Case(
        rf"""FROM {BASE}
ARG A=1
ENV B=2
COPY other /tree
COPY src/lib /tree/lib
COPY c.md /tree/
RUN cd /tree; rm c.md; mv lib moved; ln main.c twin.c; ln -s main.c link; mkfifo pipe; chmod 2755 .; \
    chown 70000:7 main.c; echo $A $B $INHERITED $HTTP_PROXY $HOME $PWD $(umask) > /tmp/variables
WORKDIR /workspace
USER app
RUN ["sh", "-c", "echo $(id) $HOME $PWD > /tmp/exec-form"]
WORKDIR /home/app
SHELL ["/bin/sh", "-exc"]
RUN > slashes echo two backslashes \\
ENV AFTER=backslashes
""",
        args={"HTTP_PROXY": "http://proxy.test"},
        differences=(
            Difference(
                "A line does not go on if its last backslash is itself escaped",
                {
                    "/home/app/slashes": ("-rw-r--r-- 1000:1001", b"two backslashes \\\n"),
                    "env": {"PATH": "/usr/bin", "INHERITED": "from-base", "B": "2", "AFTER": "backslashes"},
                },
            ),
        ),
    ),
    "here-documents in run": Case(f"""FROM {BASE} AS parent
ONBUILD RUN echo triggered > /triggered
FROM parent
ENV V=value
RUN <<EOF
# a comment
echo $V > /script
EOF
RUN cat <<-ONE > /one && cat <<'TWO' > /two
\t$V
\tONE
$V
TWO
"""),
    "network": Case(f"FROM {BASE}\nRUN --network=host echo ran > /ran\n"),
    "downloads": Case(f"""FROM {BASE}
ARG WEB
ADD --checksum=sha256:{hashlib.sha256(DOWNLOAD).hexdigest()} $WEB/moved/file.txt /named
ADD --chown=app --chmod=644 $WEB/t.tgz?query=1 /opt/
ADD $WEB/repository.git#v1:docs /docs
"""),
}
