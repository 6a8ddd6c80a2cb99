# One GPU node. Put TURNBRIDGE_API_KEY in a .env file beside this one; without it the bridge refuses to start.
name: turnbridge

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, unlike the default

services:
  engine:
    <<: *confined
    image: turnbridge-vllm
    pull_policy: build
    build: { context: ../.., target: vllm }
    entrypoint: [vllm, serve]
    # Routed experts are a start-up error on a dense model: leave that flag out of ENGINE_FLAGS there.
    command: >-
      ${MODEL:-Qwen/Qwen3-VL-30B-A3B-Instruct}
      --revision ${REVISION:-main}
      --host 0.0.0.0 --port 8000
      --enable-scale-out --logprobs-mode processed_logprobs --disable-uvicorn-access-log --enable-prompt-tokens-details
      --weight-transfer-config.backend=nccl
      ${ENGINE_FLAGS---enable-return-routed-experts --max-model-len 32768}
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      VLLM_API_KEY: ${ENGINE_API_KEY:-}
      VLLM_SERVER_DEV_MODE: "1" # the trainer's routes for pausing and loading weights, which take no key
      VLLM_ALLOW_RUNTIME_LORA_UPDATING: ${LOAD_LORAS:-0}
    ports: ["127.0.0.1:8000:8000"]
    networks: [engine]
    extra_hosts: ["host.docker.internal:host-gateway"] # for NCCL, the engine calls the trainer
    volumes: ["cache:/cache", "${CHECKPOINTS:-checkpoints}:/checkpoints:ro"]
    ulimits: { memlock: -1 } # NCCL pins memory
    ipc: host # workers share tensors with each other, and with a trainer on this node
    init: true
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: "${GPUS:-1}", capabilities: [gpu] }
    healthcheck:
      test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8000/health"]
      start_period: 30m

  bridge:
    <<: *confined
    image: turnbridge
    pull_policy: build
    build: { context: ../.., target: bridge }
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
      TURNBRIDGE_MODEL: ${MODEL:-Qwen/Qwen3-VL-30B-A3B-Instruct}
      TURNBRIDGE_REVISION: ${REVISION:-main}
      TURNBRIDGE_API_KEY: ${TURNBRIDGE_API_KEY:-}
      TURNBRIDGE_ENGINE_URL: http://engine:8000
      TURNBRIDGE_ENGINE_API_KEY: ${ENGINE_API_KEY:-}
      TURNBRIDGE_WAIT_FOR_POLICY: ${WAIT_FOR_POLICY:-false}
      TURNBRIDGE_IDLE_TTL: ${IDLE_TTL-86400}
    ports: ["8400:8400"]
    networks: [engine, default]
    volumes: ["data:/data", "cache:/cache"]
    read_only: true
    tmpfs: [/tmp]
    # The bridge stops first, with time for its drain_timeout.
    depends_on: [engine]
    stop_grace_period: 630s

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/monitoring/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      # Read-only and without accounts, so there is no password to change.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/turnbridge.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasources.yml:/etc/grafana/provisioning/datasources/turnbridge.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/turnbridge.yml:ro
      - ../monitoring/dashboard.json:/etc/dashboards/turnbridge.json:ro

networks:
  engine: {} # only the bridge, and a trainer's container, join the engine here

volumes:
  data: {}
  cache: {}
  checkpoints: {}
  prometheus: {}
