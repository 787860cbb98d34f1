# Set-up shared by infra/quickstart, infra/test and .ci/run. Each step does nothing the second time.
# Sourcing this file moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
VENV=$PWD/.venv
# It needs Python 3.12, so it is not in the extra `dev` or in constraints.txt.
HARBOR=harbor==0.26.0
# Container images often set this. Each of the many processes that a run starts would then compile Sandfleet anew.
unset PYTHONDONTWRITEBYTECODE

# The descriptor for progress lines. A caller that sends standard error to a log points this elsewhere.
progress=2

say() { printf '==> %s\n' "$*" >&"$progress"; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

# Runs apt-get as root, refreshing its lists first. Arguments are those of apt-get.
apt_get() {
    local as_root=()
    have apt-get || die "this host has no apt-get for 'apt-get $*'. Install the equivalent, then run this again."
    if ((EUID != 0)); then
        have sudo || die "'apt-get $*' needs root, and there is no sudo. Run that as root, then run this again."
        as_root=(sudo)
    fi
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" >&2
}

apt_update() {
    [[ ${apt_updated:-} ]] && return
    # One dead third-party source fails the update, while the lists that matter are fine.
    apt_get update || say "apt-get update failed; going on with the lists at hand"
    apt_updated=yes
}

apt_install() {
    say "Installing $*"
    apt_update
    apt_get install -y --no-install-recommends "$@" || die "could not install $*. See apt's message above."
}

# Prints the first Python that is new enough.
find_python() {
    local python
    for python in python3 /usr/bin/python3 python3.{14,13,12,11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    die "Sandfleet needs Python 3.11 or later, and this host has $(python3 --version 2>&1)." \
        "Put a newer python3 on PATH, or use Debian 12, Ubuntu 24.04 or later."
}

make_venv() {
    [[ -x $VENV/bin/python && -x $VENV/bin/pip ]] && return
    have python3 || apt_install python3 python3-venv ca-certificates
    local python
    python=$(find_python) || exit
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        apt_install "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')" ca-certificates
    fi
    say "Making the virtual environment $VENV"
    "$python" -m venv "$VENV"
}

pip_install() {
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt "$@" >&2
}

# Installs the checkout into .venv, and puts that on PATH. The argument is "." or ".[dev]".
install_project() {
    make_venv
    export PATH=$VENV/bin:$PATH
    local stamp=$VENV/.installed wanted
    wanted="$1 $({ echo "$PWD"; cat pyproject.toml constraints.txt; } | sha256sum)"
    grep -qsxF "$wanted" "$stamp" && return
    say "Installing Sandfleet into $VENV"
    pip_install -e "$1"
    # Installing for development covers the plain install too.
    printf '%s\n' "$wanted" ". ${wanted#* }" >"$stamp"
}

# The system packages that only the tests need.
install_test_packages() {
    local packages=()
    have curl || packages+=(curl)
    have jq || packages+=(jq)
    have git || packages+=(git)
    have ip || packages+=(iproute2)
    have skopeo || packages+=(skopeo)
    have musl-gcc || packages+=(musl-tools)
    have umoci || packages+=(umoci)
    [[ -x /usr/lib/podman/netavark ]] || packages+=(netavark) # buildah does not start without it
    [[ -d /usr/lib/x86_64-linux-gnu/faketime ]] || packages+=(libfaketime)
    have systemd-analyze || packages+=(systemd)
    # Ubuntu has it only as a snap. Without it, the dashboard's tests skip.
    have chromium || ! grep -qsx ID=debian /etc/os-release || packages+=(chromium)
    ((${#packages[@]} == 0)) || apt_install "${packages[@]}"
}
