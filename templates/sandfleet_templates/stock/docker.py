"""What the `docker` template adds to Debian: the daemon's start, and what its containers get from the job.

The worker writes the job's part to `GRANT`, and a wrapper around runc hands it to each container. Since runc
sits below the daemon and BuildKit alike, RUN steps get it too, and no image or `docker inspect` records it.
"""

import json

MARKER = "SANDFLEET_DOCKER"
"""A variable of the template, by which those that are built on it are known too."""
START = "start-docker"

# /dev is in memory, both in the guest and in a container. So nothing here reaches a disk or a layer.
GRANT = "/dev/.containers"
ENVIRONMENT, AUTHORITIES, APT_CONFIG = "environment.json", "ca.pem", "apt.conf"
MOUNT = "/dev/.sandfleet"
BUNDLE = f"{MOUNT}/ca-bundle.pem"

_PROGRAMS = "/usr/local/libexec/sandfleet"
REFRESH = f"{_PROGRAMS}/refresh-containers"

# Every container has these, since one in a template's snapshot has started before its job is known.
VARIABLES = {
    **dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"), BUNDLE),
    **dict.fromkeys(("PIP_CERT", "GIT_SSL_CAINFO", "AWS_CA_BUNDLE"), BUNDLE),
    "NODE_EXTRA_CA_CERTS": f"{MOUNT}/{AUTHORITIES}",
    "APT_CONFIG": f"{MOUNT}/{APT_CONFIG}",
}

PACKAGES = (
    *("docker.io", "docker-cli", "docker-compose", "docker-buildx", "kmod", "mount"),
    *("ca-certificates", "curl", "git", "iproute2", "jq", "netbase", "procps", "python3", "xz-utils"),
)
SCRIPT = "useradd --create-home --uid 1000 --shell /bin/bash --groups docker user"

_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
_CONTAINERD = """\
version = 2
root = "/var/lib/docker/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri"]

# The defaults are a few seconds, for which a busy host can keep a VM waiting.
[timeouts]
"io.containerd.timeout.shim.cleanup" = "2m"
"io.containerd.timeout.shim.load" = "2m"
"io.containerd.timeout.shim.shutdown" = "2m"
"io.containerd.timeout.task.state" = "2m"
"""
_DAEMON = {
    "containerd": _CONTAINERD_SOCKET,
    "storage-driver": "overlay2",
    # The agent keeps memory and CPU for itself only from what is beneath this cgroup.
    "cgroup-parent": "/commands/docker",
    "pidfile": "/run/docker/docker.pid",
}

_START = f"""\
#!/bin/sh -e
# Starts Docker unless it is running, and ends once it answers.
if mountpoint -q /run/docker && [ -e /run/docker/docker.pid ]; then
    if [ -e "/proc/$(cat /run/docker/docker.pid)" ]; then exit; fi
fi
if ! mountpoint -q /var/lib/docker; then
    # overlay2 cannot write to another overlay, so Docker gets a folder beside the root's changes.
    mkdir -p /run/docker /run/containerd /run/runc /var/lib/docker
    mount -t ext4 -o noatime /dev/vdc /run/docker
    mkdir -p /run/docker/docker
    mount --bind /run/docker/docker /var/lib/docker
    umount /run/docker
    # A kept disk must bring back no process ids or sockets.
    for folder in /run/docker /run/containerd /run/runc; do mount -t tmpfs -o mode=711 tmpfs $folder; done
    mount --make-rshared /
fi
mkdir -p {GRANT} {MOUNT}
cd {GRANT}
touch {AUTHORITIES} {APT_CONFIG}
[ -e {ENVIRONMENT} ] || echo '{{}}' > {ENVIRONMENT}

await() {{  # until the check succeeds, while the last program lives
    until "$@" > /dev/null 2>&1; do
        if ! kill -0 $! 2> /dev/null; then tail -n 2 /var/log/docker.log >&2; exit 1; fi
        sleep 0.5
    done
}}
cd /
export PATH={_PROGRAMS}:$PATH
echo -500 > /proc/self/oom_score_adj
# dockerd would give a containerd of its own 15 s to start, which is too little on a busy host.
if ! pgrep -x containerd > /dev/null; then
    rm -f {_CONTAINERD_SOCKET}
    setsid containerd < /dev/null >> /var/log/docker.log 2>&1 &
    await test -S {_CONTAINERD_SOCKET}
fi
# It loads its authorities within its first handshake's 10 s. The folder would only repeat the bundle twice.
SSL_CERT_DIR=/nonexistent setsid dockerd < /dev/null >> /var/log/docker.log 2>&1 &
await curl --silent --fail --unix-socket /run/docker.sock http://localhost/_ping
"""

_REFRESH_ONE = f"""\
refresh() {{
    cp {AUTHORITIES} {APT_CONFIG} "$1/files"
    if [ -s {AUTHORITIES} ] || [ ! -L "$1/link" ]; then
        cat {AUTHORITIES} "$1/own.pem" > "$1/new"
    else
        cp -P "$1/link" "$1/new"
    fi
    mv -T "$1/new" "$1/files/ca-bundle.pem"
}}"""

_REFRESH = f"""\
#!/bin/sh -e
# Gives the containers that are running the files of the job that now has this VM.
{_REFRESH_ONE}
cd {GRANT}
exec 8< .
flock 8
for container in */own.pem; do
    if [ -e "$container" ]; then refresh "${{container%/*}}"; fi
done
"""

_RUNC = f"""\
#!/bin/sh -e
# Docker's runc. It adds the job's variables to each process, and {MOUNT} to each container.
{_REFRESH_ONE}
edit() {{
    jq --compact-output --slurpfile job {GRANT}/{ENVIRONMENT} --arg files "{GRANT}/$id/files" '
        def grant: (.env // []) as $own | .env = $own + [
            {json.dumps(VARIABLES)} + $job[0]
            | delpaths([$own[] | split("=")[:1]]) | to_entries[] | "\\(.key)=\\(.value)"
        ];
        '"$1" "$2"
}}
create() (
    umask 022
    root=$(cd "$bundle" && realpath "$(jq --raw-output .root.path config.json)")
    cd {GRANT}
    exec 8< .
    flock 8
    rm -rf "./$id"
    mkdir -m 700 "$id"
    mkdir "$id/files"
    own=/etc/ssl/certs/ca-certificates.crt
    for path in $own /etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem /var/lib/ca-certificates/ca-bundle.pem
    do
        # A link in the image must not lead to a file of the VM's.
        [ -f "$root$path" ] && found=$(realpath "$root$path") || continue
        if [ "${{found#"$root"/}}" != "$found" ]; then
            ln -s $path "$id/link"
            own=$found
            break
        fi
    done
    head -c 2M "$own" > "$id/own.pem"
    refresh "$id"
    edit '.process |= grant | .process.oomScoreAdj //= 0
        | .mounts += [{{destination: "{MOUNT}", type: "bind", source: $files, options: ["bind", "ro"]}}]
    ' "$bundle/config.json" > "$id/config.json"
    ln -sf "{GRANT}/$id/config.json" "$bundle/config.json"  # BuildKit keeps its bundles on the disk
)

id= bundle= process= deletes=
for word; do
    case $id in --bundle) bundle=$word ;; --process) process=$word ;; esac
    if [ "$word" = delete ]; then deletes=yes; fi
    id=$word
done
if [ "$bundle" ]; then
    create
elif [ "$process" ]; then
    granted=$(edit grant "$process")
    ln -sf /proc/self/fd/9 "$process"  # that file is on the disk too
    exec /usr/sbin/runc "$@" 9<< END
$granted
END
elif [ "$deletes" ]; then
    /usr/sbin/runc "$@"
    exec flock {GRANT} rm -rf "{GRANT}/$id"
fi
exec /usr/sbin/runc "$@"
"""

SETTINGS = {
    "/etc/containerd/config.toml": _CONTAINERD,
    "/etc/docker/daemon.json": json.dumps(_DAEMON, indent=2) + "\n",
}
PROGRAMS = {f"/usr/local/bin/{START}": _START, REFRESH: _REFRESH, f"{_PROGRAMS}/runc": _RUNC}
