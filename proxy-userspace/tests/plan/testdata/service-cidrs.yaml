# ServiceCIDRs count in nftables mode alone.
apiVersion: networking.k8s.io/v1
kind: ServiceCIDR
metadata: {name: kubernetes}
spec:
  cidrs: [10.96.0.0/16, "fd00:96::/112"]
---
kind: ServiceCIDR
metadata: {name: more}
spec:
  cidrs: [10.97.0.0/16, 10.96.0.0/16, nonsense]
