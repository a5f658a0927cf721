# Our Node's first address per family counts, internal before external.
apiVersion: v1
kind: Node
metadata:
  name: node-a
status:
  addresses:
    - {type: Hostname, address: "node-a"}
    - {type: ExternalIP, address: "203.0.113.1"}
    - {type: ExternalIP, address: "2001:db8::1"}
    - {type: InternalIP, address: "192.168.0.1"}
    - {type: InternalIP, address: "192.168.0.2"}
---
apiVersion: v1
kind: Node
metadata:
  name: node-b
status:
  addresses:
    - {type: InternalIP, address: "192.168.0.9"}
