# Requires the secret `kneemetry`, a PostgreSQL database and a Redis server. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - site.yaml
  - roles.yaml
images:
  - name: kneemetry
    newName: registry.example.org/kneemetry
