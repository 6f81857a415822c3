apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "rbacd.webhookMetadata" . }}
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
    matchConditions:
      # Removing a finalizer is an update, and must work while rbacd is down.
      - name: not-being-deleted
        expression: "oldObject == null || !has(oldObject.metadata.deletionTimestamp)"
      - name: this-revision
        expression: >-
          !has(object.metadata.labels) || !('istio.io/rev' in object.metadata.labels)
          || object.metadata.labels['istio.io/rev'] == '{{ .Values.revision }}'
    failurePolicy: Fail
    sideEffects: None
    admissionReviewVersions: [v1]
