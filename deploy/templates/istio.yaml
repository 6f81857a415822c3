{{- $mode := include "rbacd.istioMode" . }}
{{- $revision := include "rbacd.revision" . }}
{{- range (lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- if eq (get $labels "app") "sidecar-injector" }}
{{- if and (not $mode) $.Release.IsInstall }}
{{- fail (printf "Istio injects sidecars in this cluster (MutatingWebhookConfiguration %s): add --set istio.mode=watch" .metadata.name) }}
{{- end }}
{{- if and $mode (has $revision (list (get $labels "istio.io/rev") (get $labels "istio.io/tag"))) }}
{{- fail (printf "Istio has a revision or tag named %s: set the value revision to another name" $revision) }}
{{- end }}
{{- end }}
{{- end }}

{{- if $mode }}
{{- $istio := .Values.istio }}
{{- if (.Values.ambient).enabled }}
{{- fail "ztunnel has one control plane, and beside istiod that is istiod: unset ambient.enabled or istio.mode" }}
{{- end }}
{{- if eq $istio.namespace .Release.Namespace }}
{{- fail (printf "rbacd may write ConfigMaps and create Secrets in its own namespace, so that cannot be Istio's (%s): install it with -n rbacd-system --create-namespace" $istio.namespace) }}
{{- end }}
# All that rbacd may do in Istio's namespace. It writes nothing there.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "rbacd.clusterMetadata" . }}
  namespace: {{ $istio.namespace | quote }}
rules:
  # MeshConfig, and what Istio's sidecars trust.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [istio{{ include "rbacd.istioSuffix" . }}, istio-ca-root-cert, istio-ca-crl]
    verbs: [get, list, watch]
  {{- if eq $mode "move" }}
  # istiod's CA.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [cacerts, istio-ca-secret]
    verbs: [get, list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "rbacd.clusterMetadata" . }}
  namespace: {{ $istio.namespace | quote }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: rbacd }
subjects:
  - { kind: ServiceAccount, name: rbacd, namespace: {{ .Release.Namespace | quote }} }
{{- end }}
