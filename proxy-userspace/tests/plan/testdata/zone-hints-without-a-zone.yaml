# A node without a zone uses every ready endpoint.
kind: Node
metadata:
  name: node-a
status:
  addresses: [{type: InternalIP, address: 192.168.0.1}]
---
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 80}]
---
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
ports: [{port: 8080}]
endpoints:
  - {addresses: [10.244.2.1], hints: {forZones: [{name: east}]}}
  - {addresses: [10.244.2.2], hints: {forZones: [{name: west}]}}
