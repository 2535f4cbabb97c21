# docs/monitoring.md explains these rules, and has a runbook entry for each alert.
groups:
  # One group, so that the alerts see the recorded series of the same moment.
  - name: sircplus-decisions
    rules:
      # Counts of the whole fleet over five windows. The expected counts are counters too, so they
      # stay right through a reload, with replicas on different bundles, and when one vanishes.
      # A short window needs four scrapes: from fewer, `increase` would overstate the sample.
      - record: sircplus:decisions:increase
        labels: {window: 30s}
        expr: |
          sum by (job, decision, reason) (increase(sircplus_decisions_total[30s]))
          and on (job) count_over_time(sircplus_decisions_total[30s]) >= 4
      - record: sircplus:decisions:increase
        labels: {window: 2m}
        expr: |
          sum by (job, decision, reason) (increase(sircplus_decisions_total[2m]))
          and on (job) count_over_time(sircplus_decisions_total[2m]) >= 4
      - record: sircplus:decisions:increase
        labels: {window: 10m}
        expr: sum by (job, decision, reason) (increase(sircplus_decisions_total[10m]))
      - record: sircplus:decisions:increase
        labels: {window: 1h}
        expr: sum by (job, decision, reason) (increase(sircplus_decisions_total[1h]))
      - record: sircplus:decisions:increase
        labels: {window: 6h}
        expr: sum by (job, decision, reason) (increase(sircplus_decisions_total[6h]))
      - record: sircplus:expected_rejections:increase
        labels: {window: 30s}
        expr: sum by (job, kind, bound) (increase(sircplus_expected_rejections_total[30s]))
      - record: sircplus:expected_rejections:increase
        labels: {window: 2m}
        expr: sum by (job, kind, bound) (increase(sircplus_expected_rejections_total[2m]))
      - record: sircplus:expected_rejections:increase
        labels: {window: 10m}
        expr: sum by (job, kind, bound) (increase(sircplus_expected_rejections_total[10m]))
      - record: sircplus:expected_rejections:increase
        labels: {window: 1h}
        expr: sum by (job, kind, bound) (increase(sircplus_expected_rejections_total[1h]))
      - record: sircplus:expected_rejections:increase
        labels: {window: 6h}
        expr: sum by (job, kind, bound) (increase(sircplus_expected_rejections_total[6h]))
      - record: sircplus:answers:increase
        expr: sum by (job, window) (sircplus:decisions:increase)

      # The windows that are judged: those with 100 answers, unless a shorter one has 1,000.
      # So little traffic is still judged, and under much traffic an alert ends with its cause.
      - record: sircplus:answers:judged
        expr: |
          sircplus:answers:increase >= 100
          unless (
              (sircplus:answers:increase{window="2m"} and on (job) sircplus:answers:increase{window="30s"} >= 1000)
            or (sircplus:answers:increase{window="10m"} and on (job) sircplus:answers:increase{window="2m"} >= 1000)
            or (sircplus:answers:increase{window="1h"} and on (job) sircplus:answers:increase{window="10m"} >= 1000)
            or (sircplus:answers:increase{window="6h"} and on (job) sircplus:answers:increase{window="1h"} >= 1000)
          )
      - record: sircplus:rejections:share
        labels: {kind: all}
        expr: sum by (job, window) (sircplus:decisions:increase{decision="reject"}) / sircplus:answers:judged
      - record: sircplus:rejections:share
        labels: {kind: unfamiliar}
        expr: sum by (job, window) (sircplus:decisions:increase{reason="unfamiliar"}) / sircplus:answers:judged
      - record: sircplus:expected_rejections:share
        expr: sircplus:expected_rejections:increase / on (job, window) group_left sircplus:answers:judged

      # How far beyond each end of the band is "far": four standard errors, so that chance does not
      # do it, and at least p(1 - p)/4, so that a trifle does not do it under heavy traffic.
      - record: sircplus:expected_rejections:variance
        expr: sircplus:expected_rejections:share * (1 - sircplus:expected_rejections:share)
      - record: sircplus:expected_rejections:margin
        expr: |
          4 * sqrt(sircplus:expected_rejections:variance / on (job, window) group_left sircplus:answers:judged)
            > sircplus:expected_rejections:variance / 4
          or sircplus:expected_rejections:variance / 4

      # Standard errors mean little for a handful of rejections, so there must be ten.
      - record: sircplus:rejections:far_above
        expr: |
          sircplus:rejections:share > ignoring (bound)
            (sircplus:expected_rejections:share{bound="high"} + sircplus:expected_rejections:margin)
          and sircplus:rejections:share * on (job, window) group_left sircplus:answers:judged >= 10

      - alert: SircplusRejectionHigh
        expr: max by (job) (sircplus:rejections:far_above{kind="all"})
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of images are rejected, far more than the bundle expects."
          runbook: docs/monitoring.md#sircplusrejectionhigh

      - alert: SircplusRejectionLow
        expr: |
          min by (job) (
            sircplus:rejections:share{kind="all"} < ignoring (bound)
              (sircplus:expected_rejections:share{bound="low"} - sircplus:expected_rejections:margin)
          )
        for: 5m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of images are rejected, far fewer than the bundle expects."
          runbook: docs/monitoring.md#sircplusrejectionlow

      - alert: SircplusUnfamiliarRising
        expr: max by (job) (sircplus:rejections:far_above{kind="unfamiliar"})
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of images are rejected as unfamiliar, far more than the bundle expects."
          runbook: docs/monitoring.md#sircplusunfamiliarrising

  - name: sircplus-classes
    rules:
      - record: sircplus:predictions:increase1h
        expr: sum by (job, label) (increase(sircplus_predictions_total[1h]))
      - record: sircplus:predictions:answers1h
        expr: sum by (job) (sircplus:predictions:increase1h) >= 200
      - record: sircplus:predictions:share1h
        expr: sircplus:predictions:increase1h / on (job) group_left sircplus:predictions:answers1h

      # On the arcsine scale a share's standard error is 1/sqrt(n), whatever the share, even 0.
      # Both the traffic and the validation images are samples. "Far" is four standard errors, and
      # 0.25, which takes a share of 1% to 5%, or of 10% to 19%. A share is compared with all that
      # the bundles of the last hour expected, so that a release does not do it.
      - record: sircplus:predictions:margin
        expr: |
          clamp_min(4 * sqrt(
            1 / sircplus:predictions:answers1h + 1 / min by (job) (min_over_time(sircplus_validation_images[1h]))
          ), 0.25)
      - alert: SircplusClassMixChanged
        expr: |
          sircplus:predictions:share1h and (
              2 * (asin(sqrt(sircplus:predictions:share1h))
                - asin(sqrt(max by (job, label) (max_over_time(sircplus_expected_class_share[1h])))))
              > on (job) group_left sircplus:predictions:margin
            or
              2 * (asin(sqrt(min by (job, label) (min_over_time(sircplus_expected_class_share[1h]))))
                - asin(sqrt(sircplus:predictions:share1h)))
              > on (job) group_left sircplus:predictions:margin
          )
        for: 10m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.label }} is {{ $value | humanizePercentage }} of the last hour's answers, far from its share at calibration."
          runbook: docs/monitoring.md#sircplusclassmixchanged

  - name: sircplus-labels
    rules:
      # The floor is a confidence sequence: unlike `low`, it stays valid though checked continually.
      - alert: SircplusPromiseBroken
        expr: |
          max by (job) (
            sircplus_accepted_error{figure="floor"} > ignoring (figure) sircplus_accepted_error{figure="promised"}
          )
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The labels show that at least {{ $value | humanizePercentage }} of accepted answers are wrong, more than the bundle allows."
          runbook: docs/monitoring.md#sircpluspromisebroken

      - alert: SircplusReviewFolderFull
        expr: |
          (sum by (job) (increase(sircplus_review_images_total{result!="stored"}[1h])) >= 5)
          / sum by (job) (increase(sircplus_review_images_total[1h])) > 0.1
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of sampled images are not stored, so the audit cannot see their traffic."
          runbook: docs/monitoring.md#sircplusreviewfolderfull

  - name: sircplus-service
    rules:
      # Failures count for images too: a batch's status is 200 even if all of its images fail.
      - record: sircplus:attempts:increase10m
        expr: |
          sum by (job) (increase(sircplus_decisions_total[10m]))
          + sum by (job) (increase(sircplus_errors_total[10m]))

      - alert: SircplusErrors
        expr: |
          (sum by (job) (increase(sircplus_errors_total{code=~"internal_error|inference_failed|non_finite_output|engine_down|review_folder_failed"}[10m])) >= 5)
          / (sircplus:attempts:increase10m >= 20) > 0.01
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts fail through the service's own fault."
          runbook: docs/monitoring.md#sircpluserrors

      - alert: SircplusSheddingLoad
        expr: |
          (sum by (job) (increase(sircplus_errors_total{code=~"overloaded|timeout"}[10m])) >= 5)
          / (sircplus:attempts:increase10m >= 20) > 0.01
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts are turned away or time out."
          runbook: docs/monitoring.md#sircplussheddingload

      # Our targets, in a job that may hold others too: by the job's name, by the pod's label, or
      # by having given our metrics in the last day.
      - record: sircplus:up
        expr: |
          up{job="sircplus"} or up{app_kubernetes_io_name="sircplus"}
          or up and last_over_time(sircplus_engine_down[1d])

      # `absent`, so that it also fires when the targets are gone from service discovery.
      - alert: SircplusDown
        expr: absent(sircplus:up == 1 unless on (job, instance) sircplus_engine_down == 1)
        for: 2m
        labels: {severity: critical, job: sircplus}
        annotations:
          summary: No replica can answer.
          runbook: docs/monitoring.md#sircplusdown

      # By its share of the time, so that a replica which keeps restarting counts too.
      - alert: SircplusReplicaDown
        expr: |
          max by (job, instance) (
            (avg_over_time(sircplus:up[5m]) < 0.5 or avg_over_time(sircplus_engine_down[5m]) > 0.5)
            and on (job, instance) sircplus:up
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down most of the time."
          runbook: docs/monitoring.md#sircplusreplicadown

      # A GPU that has gone altogether leaves nothing to find fault with, hence the second line.
      - alert: SircplusGpuMissing
        expr: |
          max by (job, instance) (
            last_over_time(sircplus_gpu_missing[2m]) == 1
            or sircplus_bundle_info{device="cpu"} == 1 and on (job, instance) max_over_time(sircplus_bundle_info{device="cuda"}[1d]) == 1
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} should use a GPU, and runs on the CPU."
          runbook: docs/monitoring.md#sircplusgpumissing

      - alert: SircplusDecodersStuck
        expr: max by (job, instance) (sircplus_decoders_stuck) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} threads stuck on an image."
          runbook: docs/monitoring.md#sircplusdecodersstuck

      - alert: SircplusReloadFailed
        expr: max by (job, instance) (last_over_time(sircplus_reload_failed[2m])) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused the new bundle, and still serves the old one."
          runbook: docs/monitoring.md#sircplusreloadfailed
