# Zone hints count if every ready endpoint has some, and some name this zone. The local set, terminating
# endpoints and open UDP flows ignore them.
kind: Node
metadata:
  name: node-a
  labels: {topology.kubernetes.io/zone: east}
status:
  addresses: [{type: InternalIP, address: 192.168.0.1}]
---
kind: Service
metadata: {name: hinted}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 53, protocol: UDP}]
---
kind: EndpointSlice
metadata: {name: hinted-1, labels: {kubernetes.io/service-name: hinted}}
ports: [{port: 53, protocol: UDP}]
endpoints:
  - {addresses: [10.244.2.1], hints: {forZones: [{name: east}]}}
  - {addresses: [10.244.2.2], hints: {forZones: [{name: west}, {name: east}]}}
  - {addresses: [10.244.2.3], hints: {forZones: [{name: west}]}}
  - {addresses: [10.244.2.4], conditions: {ready: false, serving: false}}
---
kind: Service
metadata: {name: one-unhinted}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
---
kind: EndpointSlice
metadata: {name: one-unhinted-1, labels: {kubernetes.io/service-name: one-unhinted}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.2.1], hints: {forZones: [{name: east}]}}
  - {addresses: [10.244.2.2]}
---
kind: Service
metadata: {name: none-for-us}
spec:
  clusterIP: 10.96.0.12
  ports: [{port: 80}]
---
kind: EndpointSlice
metadata: {name: none-for-us-1, labels: {kubernetes.io/service-name: none-for-us}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.2.1], hints: {forZones: [{name: west}]}}
  - {addresses: [10.244.2.2], hints: {forZones: [{name: north}]}}
  - {addresses: [10.244.2.3], conditions: {ready: false, serving: true, terminating: true}, hints: {forZones: [{name: east}]}}
---
kind: Service
metadata: {name: terminating}
spec:
  clusterIP: 10.96.0.13
  ports: [{port: 80}]
---
kind: EndpointSlice
metadata: {name: terminating-1, labels: {kubernetes.io/service-name: terminating}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.2.1], conditions: {ready: false, serving: true, terminating: true}, hints: {forZones: [{name: east}]}}
  - {addresses: [10.244.2.2], conditions: {ready: false, serving: true, terminating: true}, hints: {forZones: [{name: west}]}}
---
kind: Service
metadata: {name: local}
spec:
  clusterIP: 10.96.0.14
  ports: [{port: 80}]
  internalTrafficPolicy: Local
---
kind: EndpointSlice
metadata: {name: local-1, labels: {kubernetes.io/service-name: local}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a, hints: {forZones: [{name: west}]}}
  - {addresses: [10.244.2.1], nodeName: node-b, hints: {forZones: [{name: east}]}}
