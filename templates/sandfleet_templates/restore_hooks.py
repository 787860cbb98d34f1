"""Commands that renew, in a copy of a VM, what Sandfleet itself started there.

The host sends them, so they also work in the images and frozen guests of earlier releases.
"""

import uuid

from sandfleet_templates.models import Startup

# The agent leaves this file to systemd, whose journal is found by the id. PID 1 and journald remember it.
_MACHINE_ID = """\
set -e
read -r old < /etc/machine-id || true
echo "$0" > /etc/machine-id
if [ -f /var/lib/dbus/machine-id ]; then echo "$0" > /var/lib/dbus/machine-id; fi
for logs in /var/log/journal /run/log/journal; do
    if [ -n "$old" ] && [ -d "$logs/$old" ]; then mv "$logs/$old" "$logs/$0"; fi
done
systemctl daemon-reexec
systemctl try-restart systemd-journald.service || true  # it may be masked
"""

# Firefox seeds its random numbers once, and gives a new profile its ids. The X server has no cookie.
_BROWSER = """\
browser='^(/usr/lib/firefox-esr/|firefox-esr)'
pgrep -f "$browser" > /dev/null || exit 0
while pkill -KILL -f "$browser"; do sleep 0.1; done
shown() { xdotool search --onlyvisible --name 'Mozilla Firefox' > /dev/null 2>&1; }
while shown; do sleep 0.1; done
# A profile from before the screen came up is the template's own, and stays.
for profiles in ~/.mozilla/firefox "${XDG_CONFIG_HOME:-$HOME/.config}/mozilla/firefox"; do
    made=$(sed -n 's/.*"created": *\\([0-9]*\\).*/\\1/p' "$profiles"/*/times.json 2> /dev/null | sort -n)
    set -- $made 0
    [ "$1" -lt "$(stat -c %Y /tmp/.X0-lock)000" ] || rm -rf "$profiles" ~/.cache/mozilla
done
MOZ_DISABLE_AUTO_SAFE_MODE=1 firefox-esr about:blank > /dev/null 2>&1 &
until shown; do kill -0 $! || exit 1; sleep 0.3; done
"""
BROWSER = ("sh", "-c", _BROWSER)


def machine_id() -> tuple[str, ...]:
    """For a guest that runs systemd."""
    return "sh", "-c", _MACHINE_ID, uuid.uuid4().hex


def starts_desktop(startup: Startup) -> bool:
    """As `desktop` does, and the templates that are built on it."""
    return any("start-desktop" in word for word in startup.start)
