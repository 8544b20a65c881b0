# docker build -t finetune .                                  trains on NVIDIA GPUs, and on the CPU
# docker build -t finetune:cpu --build-arg TORCH=cpu .        small, for the CPU alone
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
# cuda is torch's usual build. Anything else is one of uv's torch backends, such as cpu or cu126.
ARG TORCH=cuda
ARG EXTRAS="onnx heic review serve"
# The user cannot write beside the sources, so without bytecode every start would compile torch again.
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON=/opt/venv/bin/python PATH=/opt/uv/bin:$PATH
RUN python3 -m venv --without-pip /opt/venv \
    && python3 -m venv /opt/uv \
    && pip install --no-cache-dir uv==0.13.15
WORKDIR /source
COPY pyproject.toml ./
RUN set -- --requirements pyproject.toml \
    && for extra in $EXTRAS; do set -- "$@" --extra "$extra"; done \
    && if [ "$TORCH" != cuda ]; then set -- "$@" --torch-backend "$TORCH"; fi \
    && uv pip install "$@"
COPY . ./
# Apart from the dependencies, so that a change to the source leaves their large layer alone.
RUN uv pip install --no-deps --prefix /opt/package .

FROM ${BASE}
ARG TORCH=cuda
# On a GPU, torch builds some kernels on first use.
# hadolint ignore=DL3008
RUN if [ "$TORCH" != cpu ]; then \
        apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 1000 --no-create-home finetune \
    && install --directory --mode 777 /runs /cache
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/package /opt/venv
# An id from `--user` has no home and no name, and torch asks for both.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=finetune XDG_CACHE_HOME=/cache
USER 1000
# From here, the default runs/ is the volume.
WORKDIR /
VOLUME ["/runs", "/cache"]
# This is for `serve --host 0.0.0.0`. There is no HEALTHCHECK, as it would fail under every other command.
EXPOSE 8000
ENTRYPOINT ["finetune"]
CMD ["--help"]
