apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: orders
  namespace: shop
spec:
  selector:
    matchLabels:
      app: orders
  action: ALLOW
  rules:
    - from:
        - source:
            serviceAccounts: [shop/storefront]
      to:
        - operation:
            methods: [GET]
            paths: [/orders/*]
