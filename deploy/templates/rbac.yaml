{{- $watches := eq (include "rbacd.istioMode" .) "watch" }}
apiVersion: v1
kind: ServiceAccount
{{ include "rbacd.metadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "rbacd.clusterMetadata" . }}
rules:
  # What configuration is compiled from.
  - apiGroups: [security.istio.io]
    resources: [authorizationpolicies, peerauthentications, requestauthentications]
    verbs: [list, watch]
  - apiGroups: [networking.istio.io]
    resources: [workloadentries, serviceentries]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods, services, namespaces]
    verbs: [list, watch]
  # Where a Service without a selector leads.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # What the ports of Istio's gateways speak, for `explain`.
  - apiGroups: [networking.istio.io, gateway.networking.k8s.io]
    resources: [gateways]
    verbs: [list, watch]
  {{- if not .Values.clusterRanges }}
  # The cluster's address ranges.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  {{- end }}
  {{- if (.Values.ambient).enabled }}
  # What each waypoint is made of, and the status of its Gateway.
  - apiGroups: [""]
    resources: [serviceaccounts, services]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [gateways/status]
    verbs: [patch]
  {{- end }}
  {{- if not $watches }}
  # The Accepted and Enforced conditions.
  - apiGroups: [security.istio.io]
    resources: [authorizationpolicies/status, peerauthentications/status, requestauthentications/status]
    verbs: [patch]
  # The trust bundle in each injected namespace. Kubernetes cannot limit `create` by name.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [rbacd-root-cert]
    verbs: [update, patch]
  # The caBundle of its own webhooks.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [rbacd]
    verbs: [patch]
  {{- end }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [rbacd-root-cert]
    verbs: [get, list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [rbacd]
    verbs: [get, list, watch]
  # Who a proxy or a reader of status is, and what the reader may see.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # The aggregated API, by which the API server says who reads status, and the CA of the certificate that it shows.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.status.rbacd.io]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "rbacd.clusterMetadata" . }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rbacd }
subjects:
  - { kind: ServiceAccount, name: rbacd, namespace: {{ .Release.Namespace | quote }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "rbacd.metadata" . }}
rules:
  # The CA: the operator's own, or else the one that rbacd makes.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ if not $watches }}cacerts, {{ end }}rbacd-ca]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # MeshConfig, the history of policies, key sets, and what proxies have reported and counted.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, patch, delete]
  # Replicas find each other, and choose the one that writes status.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "rbacd.metadata" . }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: rbacd }
subjects:
  - { kind: ServiceAccount, name: rbacd, namespace: {{ .Release.Namespace | quote }} }
