name: speechrt

services:
  speechrt:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    # Every address of the container. `ports` decides who can reach them.
    command: ["speechrt", "serve", "--host", "0.0.0.0", "--model", "${MODEL:-cosyvoice3}"]
    ports:
      - "${BIND:-127.0.0.1}:8000:8000"
      - "${BIND:-127.0.0.1}:8001:8001"
      - "${BIND:-127.0.0.1}:8002:8002"
      - "${BIND:-127.0.0.1}:8080:8080"
    environment:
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
      test: ["CMD", "curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8000/v2/health/ready"]
      interval: 10s
      timeout: 5s
      start_period: 60m
    init: true
    stop_grace_period: 30s

volumes:
  cache:
