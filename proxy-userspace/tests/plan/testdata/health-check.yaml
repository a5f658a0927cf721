# The count is of distinct ready addresses on this node, per family, over all ports.
# Only a LoadBalancer with externalTrafficPolicy Local has the port.
kind: Service
metadata: {name: web}
spec:
  clusterIPs: [10.96.0.10, "fd00:96::10"]
  ports: [{name: a, port: 80}, {name: b, port: 81}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  externalTrafficPolicy: Local
  healthCheckNodePort: 32000
---
kind: EndpointSlice
metadata: {name: web-1, labels: {kubernetes.io/service-name: web}}
ports: [{name: a, port: 80}, {name: b, port: 81}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a}
  - {addresses: [10.244.1.2], nodeName: node-a, conditions: {ready: false, serving: true, terminating: true}}
  - {addresses: [10.244.2.1], nodeName: node-b}
---
kind: EndpointSlice
metadata: {name: web-2, labels: {kubernetes.io/service-name: web}}
ports: [{name: b, port: 81}]
endpoints:
  - {addresses: [10.244.1.1], nodeName: node-a}
  - {addresses: [10.244.1.3], nodeName: node-a}
---
kind: EndpointSlice
metadata: {name: web-3, labels: {kubernetes.io/service-name: web}}
ports: [{name: a, port: 80}, {name: b, port: 81}]
endpoints:
  - {addresses: ["fd00:244::1"], nodeName: node-a, conditions: {ready: false, serving: true, terminating: true}}
---
kind: Service
metadata: {name: policy-cluster}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  healthCheckNodePort: 32001
---
kind: Service
metadata: {name: node-port}
spec:
  clusterIP: 10.96.0.12
  ports: [{port: 80, nodePort: 30080}]
  type: NodePort
  externalTrafficPolicy: Local
  healthCheckNodePort: 32002
