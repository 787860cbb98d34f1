"""What runs in a build's VMs beside the user's commands. It needs no more than BusyBox has."""

# $0 is the command. A login shell's profile may replace the PATH, so what it has dropped is put back.
LOGIN_SHELL = (
    "unset _E2B_RUN _E2B_FRESH _E2B_NEWLINE; shell=/bin/bash; [ -x $shell ] || shell=/bin/sh; "
    "exec $shell -l -c '"
    'IFS=:; for _each in $1; do case :$PATH: in *:"$_each":*) ;; *) _lost=$_lost$_each:;; esac; done; '
    'PATH=$_lost$PATH; unset IFS _each _lost; eval "set --; $2"'
    """' $shell "$PATH" "$0" """
).strip()

# In these, $0 is a user's name.
ADD_USER = """set -e
if ! id -u "$0" >/dev/null 2>&1; then
  shell=/bin/bash; [ -x $shell ] || shell=/bin/sh
  if command -v useradd >/dev/null; then
    useradd -m -s $shell "$0"
  else
    id=1000
    while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "$0:x:$id:$id::/home/$0:$shell" >>/etc/passwd
    echo "$0:x:$id:" >>/etc/group
    [ ! -f /etc/shadow ] || echo "$0:*:::::::" >>/etc/shadow
    mkdir -p "/home/$0"
    chown $id:$id "/home/$0"
  fi
fi
"""

ALLOW_SUDO = """mkdir -p /etc/sudoers.d
echo "$0 ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/e2b-$(id -u "$0")"
chmod 440 "/etc/sudoers.d/e2b-$(id -u "$0")"
"""

# Whoever made the files there, the user can write to their home, and install programs without sudo.
HAND_OVER = """set -e
owner=$(id -u "$0"):$(id -g "$0")
mkdir -p "/home/$0" /usr/local
find "/home/$0" ! -user "$0" -exec chown -h "$owner" {} +
find /usr/local -type d ! -user "$0" -exec chown "$owner" {} +
"""
