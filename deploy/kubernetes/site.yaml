apiVersion: v1
kind: ConfigMap
metadata:
  name: kneemetry
data:
  KNEEMETRY_ALLOWED_SENDERS: PACS@pacs.example.org
  KNEEMETRY_DESTINATION: PACS@pacs.example.org:104
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kneemetry-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 500Gi
---
apiVersion: v1
kind: Service
metadata:
  name: kneemetry-dicom
spec:
  type: LoadBalancer
  # Preserve the source IP address, which the sender allow-list checks.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: kneemetry
    app.kubernetes.io/component: listener
  ports:
    - name: dicom
      port: 11112
---
apiVersion: v1
kind: Service
metadata:
  name: kneemetry-web
spec:
  selector:
    app.kubernetes.io/name: kneemetry
    app.kubernetes.io/component: web
  ports:
    - name: http
      port: 8000
