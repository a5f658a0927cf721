# Node hints come first. Where they do not count, zone hints do.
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
  ports: [{port: 80}]
---
kind: EndpointSlice
metadata: {name: hinted-1, labels: {kubernetes.io/service-name: hinted}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a, hints: {forZones: [{name: west}], forNodes: [{name: node-a}]}}
  - {addresses: [10.244.2.1], nodeName: node-b, hints: {forZones: [{name: east}], forNodes: [{name: node-b}]}}
---
kind: Service
metadata: {name: none-for-us}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
---
kind: EndpointSlice
metadata: {name: none-for-us-1, labels: {kubernetes.io/service-name: none-for-us}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.2.1], hints: {forZones: [{name: east}], forNodes: [{name: node-b}]}}
  - {addresses: [10.244.3.1], hints: {forZones: [{name: west}], forNodes: [{name: node-c}]}}
---
kind: Service
metadata: {name: one-unhinted}
spec:
  clusterIP: 10.96.0.12
  ports: [{port: 80}]
---
kind: EndpointSlice
metadata: {name: one-unhinted-1, labels: {kubernetes.io/service-name: one-unhinted}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a, hints: {forZones: [{name: east}], forNodes: [{name: node-a}]}}
  - {addresses: [10.244.2.1], hints: {forZones: [{name: east}]}}
  - {addresses: [10.244.3.1], hints: {forZones: [{name: west}], forNodes: [{name: node-c}]}}
