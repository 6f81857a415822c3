apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: allow-nothing
  namespace: mesh-lab
spec:
  selector:
    matchLabels:
      app: orders-v1
  action: ALLOW
