# A load balancer's addresses are served in VIP mode, each in its own family.
kind: Service
metadata: {name: web}
spec:
  clusterIPs: [10.96.0.10, "fd00:96::10"]
  ports: [{port: 80, nodePort: 30080}]
  type: LoadBalancer
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.1}
      - {ip: 203.0.113.2, ipMode: VIP}
      - {ip: 203.0.113.3, ipMode: Proxy}
      - {hostname: lb.example.com}
      - {ip: "2001:db8::1"}
      - {ip: 0.0.0.0}
---
kind: Service
metadata: {name: single-stack}
spec:
  clusterIP: 10.96.0.11
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.4}
      - {ip: "2001:db8::4"}
