# The output of `kubectl get svc,endpointslices -A -o yaml` loads without a warning.
apiVersion: v1
items:
- apiVersion: v1
  kind: Service
  metadata:
    creationTimestamp: "2026-12-31T12:34:24Z"
    labels:
      component: apiserver
      provider: kubernetes
    name: kubernetes
    namespace: default
    resourceVersion: "197"
    uid: 54189ee8-6eee-44c9-8589-0dfc3654b732
  spec:
    clusterIP: 10.96.0.1
    clusterIPs:
    - 10.96.0.1
    internalTrafficPolicy: Cluster
    ipFamilies:
    - IPv4
    ipFamilyPolicy: SingleStack
    ports:
    - name: https
      port: 443
      protocol: TCP
      targetPort: 6443
    sessionAffinity: None
    type: ClusterIP
  status:
    loadBalancer: {}
- apiVersion: v1
  kind: Service
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"apiVersion":"v1","kind":"Service","metadata":{"annotations":{},"labels":{"app":"web"},"name":"web","namespace":"default"},"spec":{"clusterIP":"10.96.0.10","clusterIPs":["10.96.0.10","fd00:96::10"],"ipFamilyPolicy":"RequireDualStack","ports":[{"name":"http","nodePort":30080,"port":80,"targetPort":"http"}],"selector":{"app":"web"},"trafficDistribution":"PreferClose","type":"NodePort"}}
    creationTimestamp: "2026-12-31T12:34:26Z"
    labels:
      app: web
    name: web
    namespace: default
    resourceVersion: "206"
    uid: c4307865-4484-44a4-b323-d21f195e3a55
  spec:
    clusterIP: 10.96.0.10
    clusterIPs:
    - 10.96.0.10
    - fd00:96::10
    externalTrafficPolicy: Cluster
    internalTrafficPolicy: Cluster
    ipFamilies:
    - IPv4
    - IPv6
    ipFamilyPolicy: RequireDualStack
    ports:
    - name: http
      nodePort: 30080
      port: 80
      protocol: TCP
      targetPort: http
    selector:
      app: web
    sessionAffinity: None
    trafficDistribution: PreferClose
    type: NodePort
  status:
    loadBalancer: {}
- addressType: IPv4
  apiVersion: discovery.k8s.io/v1
  endpoints:
  - addresses:
    - 192.168.7.1
    conditions:
      ready: true
  kind: EndpointSlice
  metadata:
    creationTimestamp: "2026-12-31T12:34:24Z"
    generation: 1
    labels:
      kubernetes.io/service-name: kubernetes
    name: kubernetes
    namespace: default
    resourceVersion: "200"
    uid: 6549bf9b-056b-4287-b8c6-55fdd014ffb2
  ports:
  - name: https
    port: 6443
    protocol: TCP
- addressType: IPv6
  apiVersion: discovery.k8s.io/v1
  endpoints: null
  kind: EndpointSlice
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"addressType":"IPv6","apiVersion":"discovery.k8s.io/v1","endpoints":[],"kind":"EndpointSlice","metadata":{"annotations":{},"labels":{"kubernetes.io/service-name":"web"},"name":"web-q9d4m","namespace":"default"}}
    creationTimestamp: "2026-12-31T12:34:26Z"
    generation: 1
    labels:
      kubernetes.io/service-name: web
    name: web-q9d4m
    namespace: default
    resourceVersion: "208"
    uid: a83b86be-d3d2-4532-a4ca-6a9205dcff39
  ports: null
- addressType: IPv4
  apiVersion: discovery.k8s.io/v1
  endpoints:
  - addresses:
    - 10.244.1.2
    conditions:
      ready: true
      serving: true
      terminating: false
    hints:
      forNodes:
      - name: node-a
      forZones:
      - name: a
    nodeName: node-a
    targetRef:
      kind: Pod
      name: web-0
      namespace: default
    zone: a
  kind: EndpointSlice
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: |
        {"addressType":"IPv4","apiVersion":"discovery.k8s.io/v1","endpoints":[{"addresses":["10.244.1.2"],"conditions":{"ready":true,"serving":true,"terminating":false},"hints":{"forNodes":[{"name":"node-a"}],"forZones":[{"name":"a"}]},"nodeName":"node-a","targetRef":{"kind":"Pod","name":"web-0","namespace":"default"},"zone":"a"}],"kind":"EndpointSlice","metadata":{"annotations":{},"labels":{"kubernetes.io/service-name":"web"},"name":"web-x7k2p","namespace":"default"},"ports":[{"name":"http","port":8080}]}
    creationTimestamp: "2026-12-31T12:34:26Z"
    generation: 1
    labels:
      kubernetes.io/service-name: web
    name: web-x7k2p
    namespace: default
    resourceVersion: "207"
    uid: a58862c4-9c37-46d4-af6a-884278ba87a0
  ports:
  - name: http
    port: 8080
    protocol: TCP
kind: List
metadata:
  resourceVersion: ""
