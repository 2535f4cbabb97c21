# docker compose up                                   the demo, Prometheus and Grafana
# SIRCPLUS_BUNDLE=bundles/fruit docker compose up     your own bundle
# docker compose --profile traffic up                 with demo traffic that drifts
# docker compose run --rm calibrate --help            the batch job
# See docs/deployment.md.
name: sircplus

x-hardened: &hardened
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # rotated, which the default is not

# The bundle's parent folder, since a mount of the bundle itself would not see it replaced.
# Without SIRCPLUS_BUNDLE this is the clone, and is not used.
x-bundles: &bundles
  type: bind
  source: ${SIRCPLUS_BUNDLE:-./bundle}/..
  target: /bundles
  bind: {create_host_path: true}

services:
  service:
    <<: *hardened
    image: sircplus-serving
    pull_policy: never
    build: {context: ., target: serving}
    entrypoint: [sh, /scripts/serve.sh]
    user: ${SIRCPLUS_USER:-10001:10001}
    init: true
    read_only: true
    tmpfs: [/tmp]
    mem_limit: ${SIRCPLUS_MEMORY:-4g}
    restart: unless-stopped
    # Durations add up: the request timeout, and 20 seconds more.
    stop_grace_period: ${SIRCPLUS_REQUEST_TIMEOUT:-60}s20s
    ports: ["127.0.0.1:${SIRCPLUS_PORT:-8080}:8080"]
    environment:
      HOST_BUNDLE: ${SIRCPLUS_BUNDLE:-}
      # These are passed on from the shell or .env, where they are set.
      SIRCPLUS_API_KEYS:
      SIRCPLUS_CORS_ORIGINS:
      SIRCPLUS_DEVICE:
      SIRCPLUS_LOG_LEVEL:
      SIRCPLUS_MAX_BATCH_IMAGES:
      SIRCPLUS_MAX_BODY_MB:
      SIRCPLUS_MAX_DECODE_MB:
      SIRCPLUS_MAX_MEMORY_MB:
      SIRCPLUS_MAX_PIXELS:
      SIRCPLUS_MAX_QUEUE:
      SIRCPLUS_MAX_UPLOAD_MB:
      SIRCPLUS_PRECISION:
      SIRCPLUS_RELOAD_INTERVAL:
      SIRCPLUS_REQUEST_TIMEOUT:
      SIRCPLUS_REVIEW_ACCEPTED:
      SIRCPLUS_REVIEW_FOLDER:
      SIRCPLUS_REVIEW_KEYS:
      SIRCPLUS_REVIEW_MAX_MB:
      SIRCPLUS_REVIEW_REJECTED:
      SIRCPLUS_ROOT_PATH:
      SIRCPLUS_THREADS:
      SIRCPLUS_WORKERS:
    volumes:
      - {<<: *bundles, read_only: true}
      - ./deploy/compose:/scripts:ro
      - demo:/demo:ro
      - review:/review
    depends_on:
      demo: {condition: service_completed_successfully, required: false}

  demo:
    <<: *hardened
    extends:
      file: deploy/compose/demo.yml
      service: demo${SIRCPLUS_BUNDLE:+-for-traffic-only}

  calibrate:
    profiles: [calibrate]
    image: sircplus-calibration
    pull_policy: never
    build: {context: ., target: calibration}
    entrypoint: [sh, /scripts/calibrate.sh]
    user: "0:0" # the script leaves root before it runs sircplus
    init: true
    environment:
      HOST_BUNDLE: ${SIRCPLUS_BUNDLE:-}
      HF_TOKEN:
    volumes:
      - *bundles
      - {type: bind, source: "${SIRCPLUS_DATA:-.}", target: /work}
      - ./deploy/compose:/scripts:ro
      - cache:/cache

  traffic:
    <<: *hardened
    profiles: [traffic]
    image: sircplus-traffic
    pull_policy: never
    build: {context: ., target: serving}
    entrypoint: [python, -m, sircplus_calibration.demo.traffic, /demo, "http://service:8080"]
    init: true
    healthcheck: {disable: true}
    environment:
      SIRCPLUS_API_KEYS:
    volumes: ["demo:/demo:ro"]
    depends_on:
      demo: {condition: service_completed_successfully}
      service: {condition: service_healthy}

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./monitoring/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    image: grafana/grafana:12.3.3
    restart: unless-stopped
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      # There is no account and no way to log in. Everyone may look, and nobody may edit.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/sircplus.json
      # Nothing calls home.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    volumes:
      - ./monitoring/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./monitoring/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./monitoring/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

volumes:
  cache:
  demo:
  prometheus:
  review:
