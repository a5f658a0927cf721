# Ports join by name and protocol, never by number or position.
apiVersion: v1
kind: Service
metadata:
  name: dns
spec:
  clusterIP: 10.96.0.53
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53}
    - {name: metrics, port: 9153}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: dns-1
  labels:
    kubernetes.io/service-name: dns
addressType: IPv4
ports:
  - {name: dns-tcp, port: 1053}
  - {name: metrics, port: 9153, protocol: UDP}
  - {name: dns, port: 2053, protocol: UDP}
endpoints:
  - addresses: [10.244.1.2]
