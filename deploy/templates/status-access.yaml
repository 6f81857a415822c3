# What `rbacd status --kube` needs to find and reach rbacd, which then decides what the caller sees.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rbacd-status
  labels: {{- include "rbacd.labels" . | nindent 4 }}
rules:
  # It names rbacd's namespace.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [rbacd]
    verbs: [get]
  # The aggregated API. rbacd registers it only while it is in use, so that an outage does not block the cluster.
  - apiGroups: [status.rbacd.io]
    resources: [servers/proxy]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rbacd-status
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rbacd.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:rbacd:https-status"]
    verbs: [get, create]
  # The replicas' own addresses, and the roots of their certificates.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [rbacd-root-cert]
    verbs: [get]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: rbacd-status
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "rbacd.labels" $ | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: rbacd-status }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated" }
{{- end }}
---
# Whoever may create tokens for this account sees the status of every namespace. No Pod runs as it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rbacd-status
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rbacd.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rbacd-status-reader
  labels: {{- include "rbacd.labels" . | nindent 4 }}
rules:
  - apiGroups: [security.istio.io]
    resources: [authorizationpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rbacd-status-reader
  labels: {{- include "rbacd.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rbacd-status-reader }
subjects:
  - { kind: ServiceAccount, name: rbacd-status, namespace: {{ .Release.Namespace | quote }} }
