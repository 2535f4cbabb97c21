apiVersion: apps/v1
kind: Deployment
metadata:
  name: sircplus
spec:
  # No `replicas`: the autoscaler owns it, and each apply would reset it.
  selector:
    matchLabels:
      app.kubernetes.io/name: sircplus
  minReadySeconds: 10
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sircplus
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
        prometheus.io/path: /metrics
    spec:
      # Otherwise the Service sets SIRCPLUS_PORT=tcp://..., which sircplus would read as its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before SIGTERM, then the request timeout, then a margin.
      terminationGracePeriodSeconds: 95
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: sircplus
      containers:
        - name: sircplus
          image: sircplus-serving:0.2.0
          args: [serve]
          envFrom:
            - configMapRef:
                name: sircplus
            - secretRef:
                name: sircplus-keys
                optional: true
          ports:
            - name: http
              containerPort: 8080
          # The CPU limit sets the number of threads. Memory covers decodes, uploads and the model.
          resources:
            requests: {cpu: "2", memory: 5Gi}
            limits: {cpu: "2", memory: 5Gi}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests keep coming until every proxy has heard that this pod is leaving.
            preStop:
              exec:
                command: [sleep, "15"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: bundles, mountPath: /bundles, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: bundles
          persistentVolumeClaim: {claimName: sircplus-bundles, readOnly: true}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
