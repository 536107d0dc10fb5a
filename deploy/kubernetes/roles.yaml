# One Deployment for each role. They share settings through YAML anchors, so they must be in one document.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: kneemetry-listener
    spec:
      replicas: 2
      selector:
        matchLabels: &listener {app.kubernetes.io/name: kneemetry, app.kubernetes.io/component: listener}
      template:
        metadata:
          labels: *listener
        spec:
          <<: &pod
            # With service links, the Service kneemetry-dicom would set KNEEMETRY_DICOM_PORT to a URL.
            enableServiceLinks: false
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 40
            securityContext:
              runAsNonRoot: true
              fsGroup: 10001
              fsGroupChangePolicy: OnRootMismatch
              seccompProfile: {type: RuntimeDefault}
            volumes:
              - {name: data, persistentVolumeClaim: {claimName: kneemetry-data}}
              - {name: tmp, emptyDir: {}}
          containers:
            - <<: &container
                name: kneemetry
                envFrom:
                  - configMapRef: {name: kneemetry}
                  - secretRef: {name: kneemetry}
                volumeMounts:
                  - {name: data, mountPath: /data}
                  - {name: tmp, mountPath: /tmp}
                securityContext:
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: {drop: [ALL]}
              image: kneemetry:cpu
              args: [serve, listener]
              ports:
                - {name: dicom, containerPort: 11112}
              readinessProbe: {exec: {command: [kneemetry, ready, listener]}, periodSeconds: 20, timeoutSeconds: 15}
              resources:
                requests: {cpu: 500m, memory: 384Mi}
                limits: {memory: 1Gi}

  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: kneemetry-worker
    spec:
      replicas: 1
      # A rolling update would block, because the old pod holds the GPU.
      strategy: {type: Recreate}
      selector:
        matchLabels: &worker {app.kubernetes.io/name: kneemetry, app.kubernetes.io/component: worker}
      template:
        metadata:
          labels: *worker
        spec:
          <<: *pod
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - <<: *container
              image: kneemetry:gpu
              args: [serve, worker]
              readinessProbe: {exec: {command: [kneemetry, ready, worker]}, periodSeconds: 30, timeoutSeconds: 15}
              resources:
                requests: {cpu: "2", memory: 3Gi}
                limits: {memory: 8Gi, nvidia.com/gpu: 1}

  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: kneemetry-sender
    spec:
      replicas: 2
      selector:
        matchLabels: &sender {app.kubernetes.io/name: kneemetry, app.kubernetes.io/component: sender}
      template:
        metadata:
          labels: *sender
        spec:
          <<: *pod
          containers:
            - <<: *container
              image: kneemetry:cpu
              args: [serve, sender, sweeper]
              readinessProbe:
                exec: {command: [kneemetry, ready, sender, sweeper]}
                periodSeconds: 30
                timeoutSeconds: 15
              resources:
                requests: {cpu: 200m, memory: 512Mi}
                limits: {memory: 1Gi}

  - apiVersion: apps/v1
    kind: Deployment
    metadata:
      name: kneemetry-web
    spec:
      replicas: 2
      selector:
        matchLabels: &web {app.kubernetes.io/name: kneemetry, app.kubernetes.io/component: web}
      template:
        metadata:
          labels: *web
        spec:
          <<: *pod
          containers:
            - <<: *container
              image: kneemetry:cpu
              args: [serve, web]
              ports:
                - {name: http, containerPort: 8000}
              readinessProbe: {httpGet: {path: "/healthz?role=web", port: http}, timeoutSeconds: 15}
              resources:
                requests: {cpu: 200m, memory: 512Mi}
                limits: {memory: 2Gi}
