# Ranges that hold the Node's primary address also admit the load balancer's own, in that family.
kind: Node
metadata:
  name: node-a
status:
  addresses: [{type: InternalIP, address: 192.168.0.1}]
---
kind: Service
metadata: {name: holds-node}
spec:
  clusterIPs: [10.96.0.10, "fd00:96::10"]
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: [192.168.0.0/24, "2001:db8:1::/48"]
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.1}
      - {ip: "2001:db8::1"}
      - {ip: 203.0.113.2}
---
kind: Service
metadata: {name: misses-node}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  loadBalancerSourceRanges: [192.168.1.0/24]
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.3}
