apiVersion: rbacd.io/v1
kind: PolicyTest
defaults:
  workload: shop/orders
  port: 8080
  from: cluster.local/ns/shop/sa/storefront
  path: /orders/7
tests:
  - { name: the storefront reads orders, method: GET, expect: allow }
  - { name: it deletes none, method: DELETE, expect: deny }
  - { name: a caller without an identity reads none, from: null, method: GET, expect: deny }
