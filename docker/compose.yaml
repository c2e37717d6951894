name: speechrt

x-needs-a-key: ${BIND:+${SPEECHRT_API_KEY:?BIND opens the gateway to other machines, so give it a key}}

services:
  speechrt:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    # Every address of the container. `ports` decides who can reach them.
    command:
      - speechrt
      - serve
      - --model=${MODEL:-cosyvoice3}
      - --triton-host=0.0.0.0
      - --host=0.0.0.0
      - --no-auth  # a key that is given still applies
      - --allow-host=${ALLOW_HOST:-localhost}
    ports:
      - "${TRITON_BIND:-127.0.0.1}:8000:8000"
      - "${TRITON_BIND:-127.0.0.1}:8001:8001"
      - "${TRITON_BIND:-127.0.0.1}:8002:8002"
      - "${BIND:-127.0.0.1}:8080:8080"
    environment:
      - SPEECHRT_REQUIRE_GPU=${SPEECHRT_REQUIRE_GPU:-1}
      - SPEECHRT_API_KEY
      - HF_TOKEN
      - HF_ENDPOINT
    volumes:
      - cache:/cache
    # Triton's Python processes pass tensors through /dev/shm, which Docker limits to 64 MB.
    shm_size: 2gb
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    healthcheck:
      test: ["CMD", "curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8080/health/ready"]
      interval: 10s
      timeout: 5s
      start_period: 60m
    init: true
    stop_grace_period: 130s  # for --drain-seconds

volumes:
  cache:
