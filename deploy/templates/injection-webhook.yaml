{{- if ne (include "rbacd.istioMode" .) "watch" }}
{{- $revision := include "rbacd.revision" . }}
{{- $noInjectionLabel := dict "key" "istio-injection" "operator" "DoesNotExist" }}
{{- $noRevision := dict "key" "istio.io/rev" "operator" "DoesNotExist" }}
{{- $ourRevision := dict "key" "istio.io/rev" "operator" "In" "values" (list $revision) }}
{{- $enabled := dict "key" "istio-injection" "operator" "In" "values" (list "enabled") }}
{{- $optedIn := dict "key" "sidecar.istio.io/inject" "operator" "In" "values" (list "true") }}
{{- $notOptedOut := dict "key" "sidecar.istio.io/inject" "operator" "NotIn" "values" (list "false") }}
{{- $notSystem := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" (list "kube-system" "kube-public" "kube-node-lease") }}

{{- /* A selector cannot say "or", so each way to ask for a sidecar is a webhook. No Pod matches two. */}}
{{- $ways := dict
  "namespace-revision" (dict "namespace" (list $ourRevision $noInjectionLabel) "pod" (list $notOptedOut))
  "pod-revision" (dict "namespace" (list $noRevision $noInjectionLabel) "pod" (list $ourRevision $notOptedOut)) }}
{{- if eq $revision "default" }}
{{- $ways = merge $ways (dict
  "namespace" (dict "namespace" (list $enabled) "pod" (list $notOptedOut))
  "pod" (dict "namespace" (list $noRevision $noInjectionLabel) "pod" (list $optedIn $noRevision))) }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "rbacd.webhookMetadata" . }}
webhooks:
  {{- range $name, $way := $ways }}
  - name: {{ $name }}.inject.rbacd.io
    # rbacd fills in the caBundle.
    clientConfig:
      service: { name: rbacd, namespace: {{ $.Release.Namespace | quote }}, path: /inject }
    rules:
      - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE] }
    namespaceSelector:
      matchExpressions: {{ append $way.namespace $notSystem | toJson }}
    objectSelector:
      matchExpressions: {{ toJson $way.pod }}
    # A Pod that slipped through would run without policy.
    failurePolicy: Fail
    sideEffects: None
    admissionReviewVersions: [v1]
  {{- end }}
{{- end }}
