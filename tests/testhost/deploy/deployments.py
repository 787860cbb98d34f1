"""The two ways to deploy, each installed with the guide's commands, and operated as the docs say."""

import json
import secrets
import time

from tests.support.guides import blocks
from tests.support.processes import scaled, wait_until

_COMPOSE_UP, _INSTALL_UNITS, _START_UNITS = blocks("docs/guides/deploy.md", "sh")
# All is emulated here, and guests twice over. A warm pool would only compete with the jobs.
_FOR_A_SLOW_HOST = f"""
SANDFLEET_DEADLINE_SCALE={scaled(10):g}
SANDFLEET_LEASE=3m
SANDFLEET_CLAIM_WITHIN=1m
SANDFLEET_POOL_SIZE=0
SANDFLEET_PREWARM=,
"""
_LONGEST = 1800


class Deployment:
    token = ""

    def __init__(self, host):
        self.host = host

    def text(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        status, text = self.host.request(8700, method, f"/v1{path}", body and json.dumps(body), headers)
        assert 200 <= status < 300, f"{method} {path}: {status} {text}"
        return text

    def api(self, method, path, body=None):
        return json.loads(self.text(method, path, body))

    def workers(self):
        return [each for each in self.api("GET", "/workers")["workers"] if each["state"] != "offline"]

    def wait_for(self, predicate, what):
        return wait_until(lambda: predicate() or time.sleep(10), what, timeout=_LONGEST)

    def wait_until_ready(self):
        self.wait_for(lambda: self.host.request(8700, "GET", "/readyz")[0] == 200, "the server")
        self.wait_for(lambda: any(each["state"] == "ready" for each in self.workers()), "a worker")


class Systemd(Deployment):
    """Both units, beside Debian's Redis and a SeaweedFS whose keys are in root's AWS files."""

    def install(self):
        secret = secrets.token_hex(32)
        self.host.run(f"""
            printf 'appendonly yes\\nappendfsync always\\n' >> /etc/redis/redis.conf
            systemctl start redis-server
            mkdir -p /srv/s3 /root/.aws
            systemd-run --quiet --unit s3 -E AWS_ACCESS_KEY_ID=test -E AWS_SECRET_ACCESS_KEY={secret} \\
                /srv/images/seaweedfs/usr/bin/weed server -dir=/srv/s3 -ip=127.0.0.1 -s3 \\
                -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=64 -volume.max=100
            printf '[default]\\naws_access_key_id = test\\naws_secret_access_key = {secret}\\n' \\
                > /root/.aws/credentials
        """)
        self.host.run(_INSTALL_UNITS)
        self.wait_for(lambda: self.host.request(8333, "GET", "/healthz")[0] == 200, "S3")
        self.host.run(f"""
            file=/etc/sandfleet/sandfleet.env
            sed -i -e 's|^SANDFLEET_REDIS_URL=|&redis://127.0.0.1:6379/0|' \\
                -e 's|^SANDFLEET_STORE_URL=|&s3://sandfleet/production|' \\
                -e 's|^SANDFLEET_FLEET_KEY=|&{secrets.token_hex(32)}|' \\
                -e 's|^#AWS_ENDPOINT_URL=.*|AWS_ENDPOINT_URL=http://127.0.0.1:8333|' $file
            echo '{_FOR_A_SLOW_HOST}' >> $file
            systemd-run --quiet --pipe -p EnvironmentFile=$file \\
                /opt/sandfleet/bin/python - < infra/create-bucket
            mkdir -p /var/cache/sandfleet && mount --bind /work/cache /var/cache/sandfleet
        """)
        self.token = self.host.run(_START_UNITS)

    def logs(self):
        return self.host.run("journalctl --no-pager -n 150 -u 'sandfleet-*'")

    def worker_pids(self):
        return self.host.run("systemctl show --value -p MainPID sandfleet-worker").split()

    def python_as_worker(self, file):
        """Run it in a unit that has all the restrictions of the worker's."""
        return self.host.run(f"""
            cd /etc/systemd/system
            cp sandfleet-worker.service twin.service
            printf '%s\\n' [Service] Type=oneshot Restart=no StandardOutput=truncate:/run/twin \\
                ExecStart= 'ExecStart=/usr/bin/python3 -I -S {file}' >> twin.service
            systemctl start twin && cat /run/twin
        """)

    def begin_to_stop_workers(self):
        self.host.run("systemctl stop --no-block sandfleet-worker")

    def exit_codes_of_workers(self):
        self.host.run("systemctl stop sandfleet-worker")
        state = self.host.run("systemctl show --value -p Result -p ExecMainStatus sandfleet-worker").split()
        assert "success" in state
        return {int(word) for word in state if word.isdecimal()}

    def restart(self):
        self.host.run("systemctl restart redis-server sandfleet-server sandfleet-worker")


class Compose(Deployment):
    def install(self):
        self.host.run("/work/start-docker")
        # The guest kit and `code` come built, since that takes Debian's whole archive, and hours here.
        self.host.run(f"""
            echo '{_FOR_A_SLOW_HOST}' > .env
            docker volume create --opt type=none --opt o=bind --opt device=/work/cache sandfleet_cache
            cp /work/slow-start.yml docker-compose.override.yml
        """)
        self.token = self.host.run(f"{_COMPOSE_UP}\necho $SANDFLEET_TOKEN", 2 * _LONGEST).split()[-1]

    def logs(self):
        return self.host.run("docker compose ps --all; docker compose logs --tail 60")

    def worker_pids(self):
        inits = self._inspect_workers(".State.Pid")
        return self.host.run(f"pgrep --parent {','.join(inits)} sandfleet").split()

    def python_as_worker(self, file):
        return self.host.run(f"docker compose exec -T worker python3 -I -S - < {file}")

    def begin_to_stop_workers(self):
        self.host.run("docker compose stop worker > /dev/null 2>&1 &")

    def exit_codes_of_workers(self):
        return set(map(int, self.host.run("docker wait $(docker compose ps --all --quiet worker)").split()))

    def restart(self):
        self.host.run("docker compose down && docker compose up --wait")

    def _inspect_workers(self, field):
        return self.host.run(f"docker inspect -f '{{{{{field}}}}}' $(docker compose ps -q worker)").split()
