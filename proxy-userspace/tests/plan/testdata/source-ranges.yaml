# Ranges are trimmed and sorted into families. A family without a usable one is closed, and /0 opens it.
kind: Service
metadata: {name: both}
spec:
  clusterIPs: [10.96.0.10, "fd00:96::10"]
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: [" 198.51.100.7/24 ", "2001:db8:1::/48", 10.0.0.0/8]
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.1}
      - {ip: "2001:db8::1"}
---
kind: Service
metadata: {name: ipv4-for-all}
spec:
  clusterIPs: [10.96.0.11, "fd00:96::11"]
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: [0.0.0.0/0, 10.0.0.0/8]
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.2}
      - {ip: "2001:db8::2"}
---
kind: Service
metadata: {name: unusable}
spec:
  clusterIP: 10.96.0.12
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: [198.51.100.0]
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.3}
---
kind: Service
metadata: {name: empty-list}
spec:
  clusterIP: 10.96.0.13
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: []
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.4}
