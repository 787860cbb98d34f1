# A fleet on one x86-64 Linux host with KVM. docs/guides/deploy.md explains it.
#
#   infra/make-env && docker compose up --build --wait --scale worker=2
name: sandfleet

x-s3-login: &s3-login
  AWS_ACCESS_KEY_ID: sandfleet
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run infra/make-env, which writes random secrets to .env}
  AWS_EC2_METADATA_DISABLED: "true"

x-store: &store
  <<: *s3-login
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  SANDFLEET_STORE_URL: s3://sandfleet

x-fleet: &fleet
  <<: *store
  SANDFLEET_REDIS_URL: redis://:${REDIS_PASSWORD:?run infra/make-env, which writes random secrets to .env}@redis:6379/0
  SANDFLEET_FLEET_KEY: ${SANDFLEET_FLEET_KEY:?run infra/make-env, which writes random secrets to .env}

x-sandfleet: &sandfleet
  build: {context: ., dockerfile: infra/Dockerfile}
  env_file: [{path: .env, required: false}] # for any other setting of docs/reference/settings.md
  init: true # reaps orphans, and passes a signal to Sandfleet alone, not to its VMs
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &rotated {driver: local}

# A worker is root in order to jail its VMMs, which then have no privilege at all. Docker's own profiles
# forbid the mounts that this takes, so the container is no boundary around the worker itself.
x-kvm: &kvm
  user: "0:0"
  cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, MKNOD, NET_ADMIN, NET_BIND_SERVICE, NET_RAW,
    SETFCAP, SETGID, SETPCAP, SETUID, SYS_ADMIN, SYS_CHROOT, SYS_NICE, SYS_PTRACE]
  security_opt: ["no-new-privileges:true", apparmor=unconfined, seccomp=unconfined, systempaths=unconfined,
    writable-cgroups=true]
  cgroup: private
  devices: [/dev/kvm, /dev/net/tun]
  volumes:
    - /var/lib/sandfleet # has no name, so that each container gets a home of its own
    - cache:/var/cache/sandfleet

x-probe: &probe
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 2m

services:
  redis:
    image: redis:7.4-alpine
    command: >-
      redis-server --port 6379 --dir /data
      --appendonly yes --appendfsync always --maxmemory-policy noeviction
      --requirepass "${REDIS_PASSWORD:?run infra/make-env, which writes random secrets to .env}"
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run infra/make-env, which writes random secrets to .env}
    volumes: [redis:/data]
    healthcheck:
      <<: *probe
      test: [CMD, redis-cli, -e, -p, "6379", ping]
    restart: unless-stopped
    logging: *rotated

  flush:
    <<: *sandfleet
    command: [flush-writes, /data]
    environment:
      S3_FLUSH: ${S3_FLUSH:-true}
    user: "0:0"
    cap_add: [DAC_OVERRIDE, FOWNER] # the files are those of SeaweedFS's user
    volumes: [s3:/data]

  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # Only the S3 gateway asks for credentials, so the other parts stay on the container's loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.peers=none
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=10000
      - -volume.minFreeSpace=1GiB
      - -volume.preStopSeconds=0
    environment: *s3-login
    volumes: [s3:/data]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    depends_on:
      flush: {condition: service_completed_successfully}
    stop_grace_period: 1m
    restart: unless-stopped
    logging: *rotated

  bucket:
    <<: *sandfleet
    command: [create-bucket]
    environment: *store
    depends_on:
      s3: {condition: service_healthy}

  # Builds the guest kit and `code` once, for all workers.
  setup:
    <<: [*kvm, *sandfleet]
    command: [sandfleet, setup]

  server:
    <<: *sandfleet
    command: [sandfleet, server, --listen, "0.0.0.0:8700"]
    environment: *fleet
    ports: ["${PUBLISH:-127.0.0.1:8700}:8700"]
    volumes: [server:/var/lib/sandfleet] # uploads wait here on their way to S3
    healthcheck:
      <<: *probe
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8700/readyz"]
    depends_on:
      redis: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
      s3: {condition: service_healthy}
    stop_grace_period: 30s
    restart: unless-stopped

  # Each worker is named after its container's host name, which Docker makes unique.
  worker:
    <<: [*kvm, *sandfleet]
    command: [sandfleet, worker, --listen, "0.0.0.0:8701"]
    environment:
      <<: *fleet
      # Left to itself, every worker would offer the whole host.
      SANDFLEET_CPUS: ${SANDFLEET_CPUS:-2}
      SANDFLEET_MEMORY: ${SANDFLEET_MEMORY:-4G}
      SANDFLEET_DISK: ${SANDFLEET_DISK:-32G}
    healthcheck:
      <<: *probe
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:8701/healthz"]
    depends_on:
      setup: {condition: service_completed_successfully}
      server: {condition: service_healthy} # so that the server, Redis and S3 stay up through a drain
    stop_grace_period: ${DRAIN_TIME:-1h}
    restart: unless-stopped

volumes:
  redis:
  s3:
  server:
  cache:
