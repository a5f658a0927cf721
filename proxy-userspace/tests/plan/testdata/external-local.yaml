# externalTrafficPolicy counts only where a Service faces the outside.
kind: Service
metadata: {name: node-port}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 80, nodePort: 30080}]
  type: NodePort
  externalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: node-port-1, labels: {kubernetes.io/service-name: node-port}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a}
  - {addresses: [10.244.2.1], nodeName: node-b}
---
kind: Service
metadata: {name: external-ip}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
  externalIPs: [203.0.113.1]
  externalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: external-ip-1, labels: {kubernetes.io/service-name: external-ip}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a}
  - {addresses: [10.244.2.1], nodeName: node-b}
---
kind: Service
metadata: {name: internal}
spec:
  clusterIP: 10.96.0.12
  ports: [{port: 80}]
  externalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: internal-1, labels: {kubernetes.io/service-name: internal}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a}
  - {addresses: [10.244.2.1], nodeName: node-b}
