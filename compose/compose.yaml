# Run ./make-secrets.sh once, then: docker compose up --build
name: lowtide

x-lowtide: &lowtide
  image: lowtide:local
  pull_policy: never
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *lowtide
  command: [serve]
  depends_on:
    topics: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:6066/readyz', timeout=4)"]
    interval: 10s
    timeout: 5s
    start_period: 5m # a first start compiles the numba kernels

x-worker-variables: &worker-variables
  LOWTIDE_CONFIG: /etc/lowtide/lowtide.toml
  LOWTIDE_WORKER_TOKEN: ${LOWTIDE_WORKER_TOKEN:?run make-secrets.sh first}
  LOWTIDE_CONNECTORS_INFLUXDB_TOKEN: ${INFLUXDB_TOKEN:?run make-secrets.sh first}

services:
  kafka:
    image: apache/kafka:4.1.2
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1 # one broker has no replica to recover from after a power failure
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 1m

  topics: # Lowtide creates its own topics, but never another program's
    image: apache/kafka:4.1.2
    command: >-
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092
      --create --if-not-exists --topic telegraf --config retention.ms=86400000
    depends_on:
      kafka: {condition: service_healthy}

  worker-1:
    <<: *worker
    build: {context: .., dockerfile: compose/Dockerfile}
    pull_policy: build
    ports: ["127.0.0.1:6066:6066"]
    environment:
      <<: *worker-variables
      LOWTIDE_WORKER_URL: http://worker-1:6066
    volumes: ["./lowtide:/etc/lowtide:ro", "worker-1:/home/lowtide"]

  worker-2:
    <<: *worker
    ports: ["127.0.0.1:6067:6066"]
    environment:
      <<: *worker-variables
      LOWTIDE_WORKER_URL: http://worker-2:6066
    volumes: ["./lowtide:/etc/lowtide:ro", "worker-2:/home/lowtide"]

  fleet: # synthetic nodes, jobs and grid, in the pool `demo`
    <<: *lowtide
    command: [demo, --fleet-only, --broker, "kafka:19092"]
    volumes: ["fleet:/home/lowtide"]
    depends_on:
      worker-1: {condition: service_healthy}

  telegraf:
    image: telegraf:1.36
    restart: unless-stopped
    volumes: ["./telegraf.conf:/etc/telegraf/telegraf.conf:ro"]
    depends_on:
      topics: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080"]
      interval: 15s
      start_period: 30s

  influxdb:
    image: influxdb:2.7
    restart: unless-stopped
    ports: ["127.0.0.1:8086:8086"]
    environment:
      DOCKER_INFLUXDB_INIT_MODE: setup
      DOCKER_INFLUXDB_INIT_USERNAME: admin
      DOCKER_INFLUXDB_INIT_PASSWORD: ${INFLUXDB_PASSWORD:?run make-secrets.sh first}
      DOCKER_INFLUXDB_INIT_ADMIN_TOKEN: ${INFLUXDB_TOKEN:?run make-secrets.sh first}
      DOCKER_INFLUXDB_INIT_ORG: lowtide
      DOCKER_INFLUXDB_INIT_BUCKET: lowtide
      DOCKER_INFLUXDB_INIT_RETENTION: 90d
      INFLUXD_REPORTING_DISABLED: "true"
    volumes: ["influxdb:/var/lib/influxdb2", "influxdb-config:/etc/influxdb2"]
    healthcheck:
      test: [CMD, influx, ping]
      interval: 10s
      start_period: 1m

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [worker-token]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      start_period: 1m

  grafana:
    image: grafana/grafana:12.2.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make-secrets.sh first}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lowtide.json
      INFLUXDB_TOKEN: ${INFLUXDB_TOKEN:?run make-secrets.sh first}
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on:
      influxdb: {condition: service_healthy}
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m

secrets:
  worker-token: {environment: LOWTIDE_WORKER_TOKEN}

volumes:
  fleet:
  grafana:
  influxdb:
  influxdb-config:
  kafka:
  prometheus:
  worker-1:
  worker-2:
