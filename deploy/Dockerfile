# Two targets: `services` runs gateways, pipelines, dispatchers and tools; `engine-cpu` adds torch and transformers.

# The full image has the compiler that Faust needs on Arm, where it has no wheel.
FROM python:3.12-bookworm AS build
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 VIRTUAL_ENV=/opt/tailrace
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN pip install --no-cache-dir uv==0.13.15 \
    && uv venv /opt/tailrace \
    && uv pip install --constraints constraints.txt --requirements pyproject.toml --extra msk

FROM build AS build-services
COPY . .
RUN uv pip install --no-deps .

FROM build AS build-engine-cpu
# Empty takes the much larger torch of the ordinary index, for a machine that cannot reach PyTorch's own.
ARG TORCH_BACKEND=cpu
RUN uv pip install --constraints constraints.txt --requirements pyproject.toml --extra transformers \
    ${TORCH_BACKEND:+"--torch-backend=$TORCH_BACKEND"}
COPY . .
RUN uv pip install --no-deps .

FROM python:3.12-slim-bookworm AS base
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home tailrace && install -d -o tailrace /home/tailrace/.cache /home/tailrace/files
ENV PATH=/opt/tailrace/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /home/tailrace
USER 10001
ENTRYPOINT ["tailrace"]

FROM base AS engine-cpu
COPY --from=build-engine-cpu /opt/tailrace /opt/tailrace
CMD ["engine"]

FROM base AS services
COPY --from=build-services /opt/tailrace /opt/tailrace
CMD ["--help"]
