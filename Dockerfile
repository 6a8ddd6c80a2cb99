# docker build --target bridge -t turnbridge .        the bridge alone, for an engine at --engine-url
# docker build --target vllm -t turnbridge-vllm .     the bridge on vLLM's image, starting the engine itself
# docker build --target speech -t turnbridge-speech . the same with vllm-omni, which speaks (docs/speech.md)
#
# All run as vLLM's own user, 2000:0, and write only to /data (rollouts), /cache (models and compiled kernels) and /tmp.

FROM vllm/vllm-openai:v0.36.0 AS vllm
# vLLM's image lacks what its `audio` extra installs.
RUN --mount=type=bind,target=/src \
    python3 -m pip install --no-cache-dir $(grep -E '^(av|scipy|soundfile|soxr)==' /src/scripts/cpu-engine/pins.txt)
RUN --mount=type=bind,target=/src sh /src/deploy/install.sh
ENV HOME=/cache TURNBRIDGE_DATA_DIR=/data TURNBRIDGE_HOST=0.0.0.0 TURNBRIDGE_PORT=8400 VLLM_NO_USAGE_STATS=1
USER 2000:0
WORKDIR /cache
EXPOSE 8400
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m CMD ["python3", "-I", "/opt/turnbridge/healthcheck.py"]
ENTRYPOINT ["turnbridge"]
CMD ["serve"]

FROM vllm/vllm-openai:v0.32.0 AS speech
# The plug-in brings the vllm-omni that it is pinned to, and that brings the audio libraries.
RUN --mount=type=bind,target=/src python3 -m pip install --no-cache-dir /src/plugin
RUN --mount=type=bind,target=/src sh /src/deploy/install.sh
ENV HOME=/cache TURNBRIDGE_DATA_DIR=/data TURNBRIDGE_HOST=0.0.0.0 TURNBRIDGE_PORT=8400 VLLM_NO_USAGE_STATS=1
ENV TURNBRIDGE_ENGINE_COMMAND=turnbridge-speech
USER 2000:0
WORKDIR /cache
EXPOSE 8400
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m CMD ["python3", "-I", "/opt/turnbridge/healthcheck.py"]
ENTRYPOINT ["turnbridge"]
CMD ["serve"]

FROM python:3.14-slim-trixie AS bridge
RUN --mount=type=bind,target=/src sh /src/deploy/install.sh
ENV HOME=/cache TURNBRIDGE_DATA_DIR=/data TURNBRIDGE_HOST=0.0.0.0 TURNBRIDGE_PORT=8400
USER 2000:0
WORKDIR /cache
EXPOSE 8400
HEALTHCHECK --interval=10s --timeout=10s --start-period=2m CMD ["python3", "-I", "/opt/turnbridge/healthcheck.py"]
ENTRYPOINT ["turnbridge"]
CMD ["serve"]
