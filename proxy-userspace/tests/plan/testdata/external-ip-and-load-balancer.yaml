# An address of both kinds escapes the source ranges in iptables mode alone.
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.10
  ports: [{port: 80}]
  type: LoadBalancer
  allocateLoadBalancerNodePorts: false
  externalIPs: [203.0.113.1]
  loadBalancerSourceRanges: [198.51.100.0/24]
status:
  loadBalancer:
    ingress:
      - {ip: 203.0.113.1}
