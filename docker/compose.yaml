# A broker, two workers and a sidecar, with CURVE between them. See docs/deployment.md.
name: streamconceal

x-service: &service
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  # Run as the owner of ./keys, because no other user can read the secret keys.
  user: ${KEYS_OWNER:-10001:10001}
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck: &healthcheck
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9570/health', timeout=4)"]
    interval: 10s
    timeout: 5s
    start_period: 60s

services:
  broker:
    <<: *service
    command: [broker, --bind, "tcp://0.0.0.0:5570", --keys, /keys, --metrics, "0.0.0.0:9570"]
    volumes: ["./keys/broker:/keys:ro"]
    ports: ["127.0.0.1:5570:5570", "127.0.0.1:9570:9570"]
    mem_limit: 4g

  worker: &worker
    <<: *service
    command: [worker, --broker, "tcp://broker:5570", --keys, /keys, --metrics, "0.0.0.0:9570"]
    volumes: ["./keys/worker:/keys:ro"]
    depends_on: [broker]
    deploy: {replicas: 2}

  cuda-worker:
    <<: *worker
    profiles: [cuda]
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    command: [worker, --broker, "tcp://broker:5570", --keys, /keys, --metrics, "0.0.0.0:9570", --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  sidecar:
    <<: *service
    command:
      - sidecar
      - ${SIDECAR_IN:-udp://0.0.0.0:5000}
      - ${SIDECAR_OUT:-udp://host.docker.internal:5001}
      - --broker
      - tcp://broker:5570
      - --keys
      - /keys
      - --metrics
      - 0.0.0.0:9570
    volumes: ["./keys/client:/keys:ro"]
    ports: ["${SIDECAR_LISTEN:-127.0.0.1}:5000:5000/udp", "127.0.0.1:9580:9570"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on: [broker]

  # The host's network carries multicast, and lets the file use any port.
  channels:
    <<: *service
    profiles: [channels]
    command: [sidecar, --config, /config/channels.toml]
    # An editor replaces a file, which a mount of only that file would not show after a reload.
    volumes: ["./config:/config:ro"]
    network_mode: host
    stop_grace_period: 70s
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9581/health', timeout=4)"]
