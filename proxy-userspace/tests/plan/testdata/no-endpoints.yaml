# A Service without usable endpoints keeps its frontends, so that they refuse.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
    - port: 80
---
apiVersion: v1
kind: Service
metadata:
  name: dns
spec:
  clusterIP: 10.96.0.53
  ports:
    - {port: 53, protocol: UDP}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: dns-1
  labels:
    kubernetes.io/service-name: dns
addressType: IPv4
ports:
  - {port: 5353, protocol: UDP}
endpoints:
  - addresses: [10.244.1.2]
    conditions: {ready: false, serving: false}
