apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: allow-client
  namespace: mesh-lab
  annotations:
    # The lab stays PERMISSIVE. A caller in plaintext has no account, so this rule refuses it.
    rbacd.io/ignore: identity-without-mtls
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
