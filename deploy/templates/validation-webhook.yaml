{{- $mode := include "rbacd.istioMode" . }}
{{- $revision := include "rbacd.revision" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "rbacd.webhookMetadata" . }}
    # By these the commands find rbacd, and read the cluster as it does. No tenant can write them.
    rbacd.io/namespace: {{ .Release.Namespace | quote }}
    rbacd.io/revision: {{ quote $revision }}
    rbacd.io/mesh-config-map: {{ include "rbacd.meshConfigMap" . | quote }}
    {{- if $mode }}
    rbacd.io/istio-mode: {{ $mode }}
    {{- end }}
{{- if ne $mode "watch" }}
webhooks:
  - name: validate.rbacd.io
    # rbacd fills in the caBundle.
    clientConfig:
      service: { name: rbacd, namespace: {{ .Release.Namespace | quote }}, path: /validate }
    rules:
      - apiGroups: [security.istio.io]
        apiVersions: [v1, v1beta1]
        resources: [authorizationpolicies, peerauthentications, requestauthentications]
        operations: [CREATE, UPDATE]
    {{- if $mode }}
    # The policies of a namespace that has not moved are for Istio to judge.
    namespaceSelector:
      matchExpressions:
        - { key: istio.io/rev, operator: In, values: [{{ quote $revision }}] }
        - { key: istio-injection, operator: DoesNotExist }
    {{- end }}
    matchConditions:
      # Removing a finalizer is an update, and must work while rbacd is down.
      - name: not-being-deleted
        expression: "oldObject == null || !has(oldObject.metadata.deletionTimestamp)"
      - name: this-revision
        expression: >-
          !has(object.metadata.labels) || !('istio.io/rev' in object.metadata.labels)
          || object.metadata.labels['istio.io/rev'] == '{{ $revision }}'
    failurePolicy: Fail
    sideEffects: None
    admissionReviewVersions: [v1]
{{- end }}
