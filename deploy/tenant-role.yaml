# Lets the ServiceAccount policy-deployer write policies in one namespace:
#   kubectl apply -n NAMESPACE -f deploy/tenant-role.yaml
# Never apply it to the root namespace, whose policies govern the whole mesh.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: policy-deployer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: policy-author
rules:
  # Not their status, so that an author cannot forge the Enforced condition.
  - apiGroups: [security.istio.io]
    resources: [authorizationpolicies]
    verbs: [get, list, watch, create, update, patch, delete]
  # Writing these would let an author turn off mTLS, or name a token issuer of their own.
  - apiGroups: [security.istio.io]
    resources: [peerauthentications, requestauthentications]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: policy-author
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: policy-author }
subjects:
  - { kind: ServiceAccount, name: policy-deployer }
