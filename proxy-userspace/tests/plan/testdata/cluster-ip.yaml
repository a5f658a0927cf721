# Backends are sorted, take the slice's port, and are local where nodeName is ours.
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
  - addresses: [10.244.2.2]
    nodeName: node-b
  - addresses: [10.244.1.2]
    nodeName: node-a
  - addresses: [192.0.2.7]
