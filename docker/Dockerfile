# Run from the root of the repository:
#   docker build -f docker/Dockerfile --target cpu -t kneemetry:cpu .
#   docker build -f docker/Dockerfile --target gpu -t kneemetry:gpu .

FROM python:3.14-slim-trixie AS build-cpu
WORKDIR /src
COPY pyproject.toml requirements.lock ./
COPY service service
COPY migrations migrations
COPY models models
RUN python -m venv /opt/kneemetry \
    && /opt/kneemetry/bin/pip install --no-cache-dir --constraint requirements.lock .

FROM build-cpu AS build-gpu
RUN /opt/kneemetry/bin/pip install --no-cache-dir --constraint requirements.lock ".[gpu]"

FROM python:3.14-slim-trixie AS base
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data --shell /usr/sbin/nologin kneemetry \
    && install --directory --owner kneemetry --group kneemetry --mode 700 /data
# The service listens on every interface of the container, so it does not start without KNEEMETRY_ALLOWED_SENDERS.
ENV PATH=/opt/kneemetry/bin:$PATH \
    KNEEMETRY_DATA_DIR=/data \
    KNEEMETRY_BIND=0.0.0.0 \
    KNEEMETRY_LOG_FORMAT=json
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 11112 8000
HEALTHCHECK --interval=30s --timeout=20s --start-period=60s CMD ["kneemetry", "ready"]
ENTRYPOINT ["kneemetry"]
CMD ["serve"]

# CUDA and cuDNN come from the gpu extra; the driver comes from the host, through the NVIDIA Container Toolkit.
FROM base AS gpu
COPY --from=build-gpu /opt/kneemetry /opt/kneemetry
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    KNEEMETRY_DEVICE=cuda

FROM base AS cpu
COPY --from=build-cpu /opt/kneemetry /opt/kneemetry
