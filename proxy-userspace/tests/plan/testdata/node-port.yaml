# NodePort and LoadBalancer Services have NodePorts, unless they opt out.
apiVersion: v1
kind: Service
metadata:
  name: node
spec:
  type: NodePort
  clusterIP: 10.96.0.10
  ports:
    - {port: 80, nodePort: 30080}
---
apiVersion: v1
kind: Service
metadata:
  name: balanced
spec:
  type: LoadBalancer
  clusterIP: 10.96.0.11
  ports:
    - {port: 80, nodePort: 30081}
---
apiVersion: v1
kind: Service
metadata:
  name: opted-out
spec:
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  clusterIP: 10.96.0.12
  ports:
    - port: 80
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: node-1
  labels:
    kubernetes.io/service-name: node
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.2]
