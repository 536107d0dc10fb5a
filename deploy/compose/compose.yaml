# kneemetry with PostgreSQL, Redis, and an Orthanc that routes images to it. See docs/deployment.md.
name: kneemetry

x-settings: &settings
  KNEEMETRY_DATABASE_URL: postgresql://kneemetry:${DATABASE_PASSWORD:?}@postgres:5432/kneemetry
  KNEEMETRY_BROKER_URL: redis://:${BROKER_PASSWORD:?}@redis:6379/0
  KNEEMETRY_ALLOWED_SENDERS: ORTHANC@orthanc
  KNEEMETRY_DESTINATIONS: '{"default": {"address": "ORTHANC@orthanc:4242", "commitment": true}}'

x-role: &role
  environment: *settings
  volumes:
    - data:/data
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started
  restart: unless-stopped
  init: true
  stop_grace_period: 40s
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true

services:
  kneemetry:
    <<: *role
    build:
      context: ../..
      dockerfile: docker/Dockerfile
      target: cpu
    ports:
      - 127.0.0.1:8000:8000

  gpu-worker:
    <<: *role
    profiles: [gpu]
    build:
      context: ../..
      dockerfile: docker/Dockerfile
      target: gpu
    command: [serve, worker]
    healthcheck:
      test: [CMD, kneemetry, ready, worker]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  postgres:
    image: postgres:17-bookworm
    environment:
      POSTGRES_USER: kneemetry
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?}
    volumes:
      - ledger:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kneemetry]
      interval: 5s
      retries: 24
    restart: unless-stopped

  redis:
    image: redis:7.2-bookworm
    command: [redis-server, --save, "", --requirepass, "${BROKER_PASSWORD:?}"]
    restart: unless-stopped

  orthanc:
    image: jodogne/orthanc:1.12.4
    environment:
      ORTHANC_PASSWORD: ${ORTHANC_PASSWORD:?}
    volumes:
      - ./orthanc.json:/etc/orthanc/orthanc.json:ro
      - ./route.lua:/etc/orthanc/route.lua:ro
      - pacs:/var/lib/orthanc/db
    ports:
      - 127.0.0.1:4242:4242
      - 127.0.0.1:8042:8042
    restart: unless-stopped

volumes:
  data:
  ledger: # The database. Existing installations use this volume name.
  pacs:
