# One image for servers and workers. From the top of the checkout:
#   docker build -f infra/Dockerfile -t sandfleet .
FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
RUN python3 -m venv /opt/sandfleet
COPY . /src
RUN /opt/sandfleet/bin/pip install --no-cache-dir -c /src/constraints.txt /src

FROM debian:bookworm-slim
# curl is for health checks. The rest is what `sandfleet setup` asks for.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl python3 \
        e2fsprogs lz4 mmdebstrap qemu-system-x86 qemu-utils redis-server uidmap \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it covers.
RUN groupadd --gid 10001 sandfleet \
    && useradd --system --uid 10001 --gid 10001 --home-dir /var/lib/sandfleet sandfleet \
    && install -d -o sandfleet -g sandfleet -m 700 /var/lib/sandfleet /var/cache/sandfleet
COPY --from=build /opt/sandfleet /opt/sandfleet
COPY infra/create-bucket infra/flush-writes /opt/sandfleet/bin/

ENV PATH=/opt/sandfleet/bin:$PATH
ENV SANDFLEET_HOME=/var/lib/sandfleet
ENV SANDFLEET_CACHE=/var/cache/sandfleet
USER 10001:10001
WORKDIR /var/lib/sandfleet
EXPOSE 8700 8701
CMD ["sandfleet", "--help"]
