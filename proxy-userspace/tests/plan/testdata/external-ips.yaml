# Each externalIP is served once, in a family that the Service has. A bad one affects only itself.
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 80}]
  externalIPs: [203.0.113.1, 203.0.113.001, 10.96.0.10, "2001:db8::1", 127.0.0.1, nonsense]
---
kind: Service
metadata: {name: rival}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
  externalIPs: [203.0.113.1]
