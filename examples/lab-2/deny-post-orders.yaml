apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: deny-post-orders
  namespace: mesh-lab
  annotations:
    istio.io/dry-run: "true"
spec:
  selector:
    matchLabels:
      app: orders-v1
  action: DENY
  rules:
    - to:
        - operation:
            ports: ["8080"]
            methods: [POST]
            paths: [/orders]
