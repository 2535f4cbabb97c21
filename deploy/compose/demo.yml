# docker-compose.yml extends one of these. With a bundle of the user's own it takes the second, so
# that `up` builds neither the demo nor the large calibration image.
services:
  demo:
    image: sircplus-demo
    pull_policy: never
    build: {context: ../.., target: calibration}
    entrypoint:
      - sh
      - -c
      - sircplus inspect /demo/bundle >/dev/null 2>&1 || sircplus demo --folder /demo --no-serve
    init: true
    network_mode: none
    volumes: ["demo:/demo"]

  demo-for-traffic-only:
    extends: demo
    profiles: [traffic]
