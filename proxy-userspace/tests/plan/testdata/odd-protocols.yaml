# SCTP is served. A port of an unknown protocol affects only itself, even as the only one.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
    - {name: signal, port: 3868, protocol: SCTP}
    - {name: quic, port: 443, protocol: QUIC}
    - {name: http, port: 80}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - {name: signal, port: 3868, protocol: SCTP}
  - {name: http, port: 8080}
endpoints:
  - addresses: [10.244.1.1]
---
kind: Service
metadata: {name: portless}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 443, protocol: QUIC}]
