# Each family has its own frontends and backends, and exists only where there is a clusterIP.
apiVersion: v1
kind: Service
metadata:
  name: both
spec:
  type: NodePort
  clusterIPs: ["fd00:96::10", 10.96.0.10]
  ports:
    - {port: 80, nodePort: 30080}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: both-4
  labels:
    kubernetes.io/service-name: both
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.2]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: both-6
  labels:
    kubernetes.io/service-name: both
addressType: IPv6
ports:
  - port: 8080
endpoints:
  - addresses: ["fd00:244::2"]
---
apiVersion: v1
kind: Service
metadata:
  name: only-six
spec:
  clusterIP: "fd00:96::11"
  ports:
    - port: 80
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: only-six-4
  labels:
    kubernetes.io/service-name: only-six
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.3]
