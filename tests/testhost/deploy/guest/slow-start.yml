# The only change to docker-compose.yml: under emulation, its services need longer to start and to answer.
x-patient: &patient
  healthcheck: {interval: 1m, start_interval: 15s, timeout: 1m, start_period: 30m}

services:
  redis: *patient
  s3: *patient
  server: *patient
  worker: *patient
