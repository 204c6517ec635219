# Build from the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t streamconceal:cpu .
#   docker build -f docker/Dockerfile --target cuda -t streamconceal:cuda .

FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/streamconceal/bin:$PATH

FROM base AS source
ENV PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/streamconceal
WORKDIR /src
COPY constraints.txt pyproject.toml README.md ./
COPY streamconceal streamconceal

FROM source AS install-cpu
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install -c constraints.txt --no-deps --index-url "$TORCH_CPU_INDEX" torch \
 && pip install -c constraints.txt ".[srt]"

# torch's default Linux wheels include the CUDA libraries. The driver comes from the host.
FROM source AS install-cuda
RUN pip install -c constraints.txt ".[srt]"

FROM base AS runtime
RUN useradd --uid 10001 --user-group --no-create-home streamconceal
USER 10001:10001
ENTRYPOINT ["streamconceal"]
CMD ["--help"]

FROM runtime AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=install-cuda /opt/streamconceal /opt/streamconceal

FROM runtime AS cpu
COPY --from=install-cpu /opt/streamconceal /opt/streamconceal
