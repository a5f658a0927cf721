# With affinity, the endpoints of each set are listed, so that a client stays only while its endpoint does.
kind: Service
metadata: {name: default-timeout}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 80}]
  sessionAffinity: ClientIP
---
kind: EndpointSlice
metadata: {name: default-timeout-1, labels: {kubernetes.io/service-name: default-timeout}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a}
  - {addresses: [10.244.2.1], nodeName: node-b}
  - {addresses: [10.244.2.2], nodeName: node-b, conditions: {ready: false, serving: true, terminating: true}}
---
kind: Service
metadata: {name: local}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
  sessionAffinity: ClientIP
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}
  internalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: local-1, labels: {kubernetes.io/service-name: local}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a, conditions: {ready: false, serving: true, terminating: true}}
  - {addresses: [10.244.2.1], nodeName: node-b}
---
kind: Service
metadata: {name: none}
spec:
  clusterIP: 10.96.0.12
  ports: [{port: 80}]
  sessionAffinity: None
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 60}}
---
kind: EndpointSlice
metadata: {name: none-1, labels: {kubernetes.io/service-name: none}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.2.1], nodeName: node-b}
