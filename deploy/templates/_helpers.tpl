{{- define "rbacd.selector" -}}
app.kubernetes.io/name: rbacd
{{- end }}

{{- define "rbacd.labels" -}}
{{ include "rbacd.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Everything is named rbacd: a cluster has one installation, and Helm refuses a second. */}}
{{- define "rbacd.clusterMetadata" -}}
metadata:
  name: rbacd
  labels: {{- include "rbacd.labels" . | nindent 4 }}
{{- end }}

{{- define "rbacd.webhookMetadata" -}}
{{ include "rbacd.clusterMetadata" . }}
  annotations:
    # AKS would edit the selectors, and Helm 4 then refuses to upgrade them.
    admissions.enforcer/disabled: "true"
{{- end }}

{{- define "rbacd.metadata" -}}
{{ include "rbacd.clusterMetadata" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- define "rbacd.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of `make dist`" .Values.image.repository -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}
