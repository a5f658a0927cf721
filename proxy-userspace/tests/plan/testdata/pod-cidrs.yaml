# podCIDRs has every family, and podCIDR only repeats its first.
kind: Node
metadata:
  name: node-a
status:
  addresses: [{type: InternalIP, address: 192.168.0.1}]
spec:
  podCIDR: 10.244.1.0/24
  podCIDRs: [10.244.1.0/24, "fd00:244:1::/64"]
