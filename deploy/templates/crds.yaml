{{- if and .Values.crds.install (not (include "rbacd.istioMode" .)) }}
{{- $served := .Capabilities.APIVersions }}
{{- /* Only Istio's own set of CRDs has this kind. */}}
{{- $hasIstio := $served.Has "networking.istio.io/v1/VirtualService" }}
{{- /* Deleting a CRD would delete every policy. */}}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- range regexSplit "(?m)^---$" (.Files.Get "crds.yaml") -1 }}
{{- $crd := fromYaml . }}
{{- if $crd.kind }}
{{- /* One that Istio or anyone else installed stays theirs. `helm template` knows only which kinds are served. */}}
{{- $isTheirs := and $hasIstio ($served.Has (printf "%s/v1/%s" $crd.spec.group $crd.spec.names.kind)) }}
{{- with lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" . }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" . }}
{{- $isTheirs = or (ne $release $.Release.Name) (ne $namespace $.Release.Namespace) }}
{{- end }}
{{- if not $isTheirs }}
---
{{ merge $crd (dict "metadata" (dict "annotations" $keep)) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
