apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: allow-client
  namespace: mesh-lab
spec:
  selector:
    matchLabels:
      app: orders-v1
  action: ALLOW
  rules:
    - from:
        - source:
            serviceAccounts: [mesh-lab/client]
      to:
        - operation:
            methods: [GET]
            paths: [/]
