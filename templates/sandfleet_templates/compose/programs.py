"""The guest's programs that bring a stack up, and that say why it is not."""

from sandfleet_templates.stock import docker

FOLDER = "/var/lib/sandfleet/stack"
PROJECT = f"{FOLDER}/compose.yaml"
STUBS = f"{FOLDER}/stubs.tar"
LAYERS = f"{FOLDER}/layers"  # a line for each image: its tag, and the name of its file system
START, REPORT = "/usr/local/bin/start-stack", "/usr/local/bin/explain-stack"

# A line for each container: its id, its service, `ready`, `waits` or `failed`, its start and its state.
_STATES = f"""\
export COMPOSE_FILE={PROJECT}
states() {{
    ids=$(docker ps --all --quiet --filter label=com.docker.compose.project.config_files={PROJECT})
    [ -z "$ids" ] || docker inspect $ids | jq --raw-output '.[] | .State as $it | [
        .Id, .Config.Labels["com.docker.compose.service"],
        if $it.Status == "exited" and $it.ExitCode == 0 then "ready"
        elif $it.Status == "exited" or $it.Error != "" or .RestartCount >= 8 then "failed"
        elif $it.Status != "running" or $it.Health.Status == "starting" then "waits"
        elif $it.Health.Status == "unhealthy" then "failed"
        else "ready" end,
        $it.StartedAt,
        if $it.Error != "" then "could not start"
        elif $it.Status == "created" then "was not started"
        elif $it.Status != "running" or .RestartCount >= 8 then
            "exited with \\($it.ExitCode)\\(if $it.OOMKilled then ", out of memory" else "" end)"
        else "is \\($it.Health.Status // "running")" end
    ] | join(" ")'
}}"""

_REPORT = f"""\
#!/bin/sh
# Prints the logs of the services that failed, or else of those that are not ready.
{_STATES}
all=$(states | grep -v ' was not started$')
found=$(echo "$all" | grep '^[^ ]* [^ ]* failed ' || echo "$all" | grep '^[^ ]* [^ ]* waits ') || exit 0
echo "$found" | while read -r id service _ _ state; do
    echo "The log of the service $service:"
    docker logs --tail 100 "$id" 2>&1
    docker inspect "$id" | jq --raw-output '.[0].State
        | (.Error | select(. != "")), (.Health.Log[-1] // empty | "Its health check said: \\(.Output)")'
    echo "The service $service $state."
done
"""

_START = f"""\
#!/bin/sh -e
# Brings the stack up, and ends once each service is healthy or has ended well.
{_STATES}
fail() {{ {REPORT}; exit 1; }}
cd {FOLDER}
# Before Docker starts, as on a kept disk it may start containers by itself.
modprobe loop
for file in *.ext4; do
    mkdir -p "${{file%.*}}"
    mountpoint -q "${{file%.*}}" ||
        mount -t ext4 -o ro "$(losetup --read-only --direct-io=on --find --show "$file")" "${{file%.*}}"
done
{docker.START}

# Docker loads each image as a stub with the right configuration. Its one layer then becomes the real files.
if [ ! -e /var/lib/docker/.stack ]; then
    docker load --quiet --input {STUBS} > /dev/null
    docker image inspect --format '{{{{.GraphDriver.Data.UpperDir}}}}' $(cut -d ' ' -f 1 {LAYERS}) |
        paste -d ' ' - {LAYERS} | while read -r layer _ name; do
            rm -r "$layer"
            ln -s "{FOLDER}/$name" "$layer"
        done
    touch /var/lib/docker/.stack
fi

docker compose --ansi never up --detach --no-build --pull never || fail
# Compose's own --wait takes a service that has done its work for one that has failed. Looking twice
# catches one that fails at once.
before=
while :; do
    now=$(states)
    if echo "$now" | grep -q '^[^ ]* [^ ]* failed '; then fail; fi
    if [ "$now" = "$before" ] && ! echo "$now" | grep -q '^[^ ]* [^ ]* waits '; then exit; fi
    before=$now
    sleep 1
done
"""

PROGRAMS = {START: _START, REPORT: _REPORT}
