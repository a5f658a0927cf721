# Defaults may be left out, and other kinds and empty documents are passed over.
kind: Service
metadata: {name: web}
spec:
  clusterIP: fd00:96::10
  ports: [{port: 80}]
---
# Nothing here.
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec: {replicas: 2}
---
kind: EndpointSlice
metadata:
  name: web
  labels: {kubernetes.io/service-name: web}
ports: [{port: 8080}]
endpoints:
  - addresses: ["fd00:244::2"]
---
