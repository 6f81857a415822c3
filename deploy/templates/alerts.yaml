{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: rbacd
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "rbacd.labels" . | fromYaml) .Values.alerts.labels | toJson }}
spec: {{- .Files.Get "alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
