# Headless and ExternalName Services get no plan. Of another proxy's, only the address is noted.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.10
  ports:
    - port: 80
---
apiVersion: v1
kind: Service
metadata:
  name: headless
spec:
  clusterIP: None
  ports:
    - port: 80
---
apiVersion: v1
kind: Service
metadata:
  name: external
spec:
  type: ExternalName
  externalName: example.com
---
apiVersion: v1
kind: Service
metadata:
  name: foreign
  labels:
    service.kubernetes.io/service-proxy-name: ""
spec:
  clusterIP: 10.96.0.11
  ports:
    - port: 80
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: foreign-1
  labels:
    kubernetes.io/service-name: foreign
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.2]
