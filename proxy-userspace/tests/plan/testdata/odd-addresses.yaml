# Only the first address counts, leading zeros are decimal, and a bad one affects only itself.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
    - port: 80
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.1, 10.244.1.2]
  - addresses: [010.244.001.010]
  - addresses: [10.244.1.256]
  - addresses: ["fd00::1"]
  - addresses: [0.0.0.0]
  - addresses: []
