{{- if .Values.crds.install }}
{{- range regexSplit "(?m)^---$" (.Files.Get "crds.yaml") -1 }}
{{- $crd := fromYaml . }}
{{- if $crd.kind }}
{{- /* One that Istio or anyone else installed stays theirs. */}}
{{- $present := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $present }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $present }}
{{- if or (not $present) (and (eq $release $.Release.Name) (eq $namespace $.Release.Namespace)) }}
---
{{ merge $crd (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
