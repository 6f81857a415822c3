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

{{/* "watch", "move", or nothing where rbacd takes istiod's place. */}}
{{- define "rbacd.istioMode" -}}
{{ (.Values.istio).mode | default "" }}
{{- end }}

{{/* What a revision adds to the names of istiod's objects. */}}
{{- define "rbacd.istioSuffix" -}}
{{ if ne .Values.istio.revision "default" }}-{{ .Values.istio.revision }}{{ end }}
{{- end }}

{{- define "rbacd.revision" -}}
{{ if and (include "rbacd.istioMode" .) (eq .Values.revision "default") }}rbacd{{ else }}{{ .Values.revision }}{{ end }}
{{- end }}

{{- define "rbacd.meshConfigMap" -}}
{{- if include "rbacd.istioMode" . -}}
{{ .Values.istio.namespace }}/istio{{ include "rbacd.istioSuffix" . }}
{{- else -}}
{{ .Release.Namespace }}/istio
{{- end }}
{{- end }}

{{- define "rbacd.metadata" -}}
{{ include "rbacd.clusterMetadata" . }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- define "rbacd.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of `make dist`" .Values.image.repository -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}
