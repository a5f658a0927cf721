# The local set has this node's ready endpoints, or else those that serve as they terminate.
kind: Service
metadata: {name: ready-here}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 80}]
  internalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: ready-here-1, labels: {kubernetes.io/service-name: ready-here}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a}
  - {addresses: [10.244.1.2], nodeName: node-a, conditions: {ready: false, serving: true, terminating: true}}
  - {addresses: [10.244.2.1], nodeName: node-b}
---
kind: Service
metadata: {name: terminating-here}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
  internalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: terminating-here-1, labels: {kubernetes.io/service-name: terminating-here}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.2], nodeName: node-a, conditions: {ready: false, serving: true, terminating: true}}
  - {addresses: [10.244.1.3], nodeName: node-a, conditions: {ready: false, serving: false, terminating: true}}
  - {addresses: [10.244.2.1], nodeName: node-b}
---
kind: Service
metadata: {name: none-here}
spec:
  clusterIP: 10.96.0.12
  ports: [{port: 80}]
  internalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: none-here-1, labels: {kubernetes.io/service-name: none-here}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.3], nodeName: node-a, conditions: {ready: false, serving: false}}
  - {addresses: [10.244.2.1], nodeName: node-b}
---
kind: Service
metadata: {name: none-usable}
spec:
  clusterIP: 10.96.0.13
  ports: [{port: 80}]
  internalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: none-usable-1, labels: {kubernetes.io/service-name: none-usable}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.3], nodeName: node-a, conditions: {ready: false, serving: false, terminating: true}}
  - {addresses: [10.244.2.1], nodeName: node-b, conditions: {ready: false, serving: false, terminating: true}}
