#!/bin/sh
# Prints the alert rules as a PrometheusRule, to pipe into `kubectl apply -f -`.
set -eu
printf '%s\n' 'apiVersion: monitoring.coreos.com/v1' 'kind: PrometheusRule' \
    'metadata:' '  name: sircplus' 'spec:'
sed 's/^/  /' "$(dirname "$0")/../../../monitoring/prometheus/rules.yml"
