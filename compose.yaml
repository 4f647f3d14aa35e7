# Two replicas on one Postgres. Untested: see docs/operations.md.
x-replica: &replica
  build: .
  restart: unless-stopped
  stop_grace_period: 20s
  depends_on:
    postgres:
      condition: service_healthy
  environment:
    STEERQ_DATABASE_URL: postgresql://steerq:${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}@postgres/steerq
    # The ports are published on loopback only. Use TLS before you publish them further.
    STEERQ_PLAINTEXT: "true"
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:7478/healthz')"]
    interval: 5s

services:
  replica-1:
    <<: *replica
    ports: ["127.0.0.1:7477:7477", "127.0.0.1:7478:7478"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:7487:7477", "127.0.0.1:7488:7478"]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: steerq
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["data:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, steerq]
      interval: 2s
      retries: 30

volumes:
  data:
