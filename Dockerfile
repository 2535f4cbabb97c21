# Targets: serving (the default), serving-cuda and calibration. See docs/deployment.md.
# Any Debian image with Python 3.11 or newer and its venv module will do as the base.
# Nothing here needs BuildKit or buildx.
ARG BASE_IMAGE=python:3.11-slim-bookworm


FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/sircplus/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    ORT_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_TELEMETRY=1
# A new volume takes the mode of the folder it is mounted on, so any user can write to these.
RUN python3 -m venv /opt/sircplus \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp sircplus \
    && install -d -m 1777 /cache /demo /review


FROM base AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY core core
COPY calibration calibration
COPY service service
COPY cli cli
RUN pip wheel --no-deps --wheel-dir /wheel .


# Each target installs sircplus itself last, so that a change of code reinstalls nothing else.
FROM base AS runtime
COPY deploy/requirements/serving.txt /opt/sircplus/
RUN pip install --no-deps --requirement /opt/sircplus/serving.txt
ENV SIRCPLUS_HOST=0.0.0.0 \
    SIRCPLUS_PORT=8080
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-c", \
    "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['SIRCPLUS_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["sircplus"]
CMD ["serve", "/mnt/models"]


# Docker's classic builder builds every stage above its target, so the small image comes first.
FROM runtime AS serving
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
USER 10001:10001


FROM runtime AS calibration
COPY deploy/requirements/calibration.txt /opt/sircplus/
RUN pip install --no-deps --requirement /opt/sircplus/calibration.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
# PyTorch asks for the user's name, which an id given with --user does not have.
ENV USER=sircplus \
    HOME=/tmp \
    XDG_CACHE_HOME=/cache
# Where GKE mounts the GPU's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
WORKDIR /work
USER 10001:10001
HEALTHCHECK NONE
CMD ["--help"]


# CUDA and cuDNN come as wheels. The NVIDIA Container Toolkit adds the host's driver; GKE only
# mounts it, at /usr/local/nvidia.
FROM runtime AS serving-cuda
COPY deploy/requirements/serving-cuda.txt /opt/sircplus/
RUN pip install --no-deps --requirement /opt/sircplus/serving-cuda.txt
COPY --from=wheel /wheel /wheel
RUN pip install --no-deps /wheel/*.whl
ENV SIRCPLUS_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001


# The last stage is the default target.
FROM serving
