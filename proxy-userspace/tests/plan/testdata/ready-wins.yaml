# New flows go to ready endpoints alone. Open UDP flows may stay on any that serve.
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
  - addresses: [10.244.1.1]
  - addresses: [10.244.1.2]
    conditions: {ready: false, serving: true, terminating: true}
  - addresses: [10.244.1.3]
    conditions: {ready: false, serving: false}
  - addresses: [10.244.1.4]
    conditions: {ready: true, serving: false}
