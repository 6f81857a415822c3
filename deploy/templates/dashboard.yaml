{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: rbacd-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "rbacd.labels" . | fromYaml) .Values.dashboard.labels | toJson }}
data:
  rbacd.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
