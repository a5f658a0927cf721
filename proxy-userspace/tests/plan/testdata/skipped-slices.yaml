# Headless, FQDN and unlabelled slices give no backends, nor does a port without a number.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
    - port: 80
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: kept
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.1]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: headless
  labels:
    kubernetes.io/service-name: web
    service.kubernetes.io/headless:
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.2]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: names
  labels:
    kubernetes.io/service-name: web
addressType: FQDN
ports:
  - port: 8080
endpoints:
  - addresses: [example.com]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: unlabelled
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.3]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: numberless
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - protocol: TCP
endpoints:
  - addresses: [10.244.1.4]
