#!/bin/sh -e
# PID 1 of the test host. /work holds the checkout, the cache and the command.
export PATH=/usr/sbin:/usr/bin
# Leaving PID 1 would panic the kernel, whose trace would push the cause off the console.
# stty waits until the console has sent all its output, which the reset would drop.
trap 'stty onlcr; echo b > /proc/sysrq-trigger' EXIT

mkdir -p /opt/venv /dev/pts /dev/shm
mount -t ext4 /dev/vdb /opt/venv
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs shm /dev/shm
mount -t tmpfs run /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
echo sandfleet > /proc/sys/kernel/hostname
ip link set lo up
cp -R /work/installed/. /opt/venv

# The command gets a cgroup of its own with every controller, like a systemd service with Delegate=yes.
sed 's/[a-z_]\+/+&/g' /sys/fs/cgroup/cgroup.controllers > /sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/command

# The output goes through a pipe, as a port can be opened only once and /dev/stdout would open it again.
mkfifo /run/output
cat /run/output > "$(echo /dev/vport*p1)" &
relay=$!
code=0
setsid --wait sh -c 'echo $$ > /sys/fs/cgroup/command/cgroup.procs && . /work/command' \
    < /dev/null > /run/output 2>&1 || code=$?
echo 1 > /sys/fs/cgroup/command/cgroup.kill
wait $relay
echo "testhost: exit code $code"
