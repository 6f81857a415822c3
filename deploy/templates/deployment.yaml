{{- $namespace := .Release.Namespace }}
{{- $sidecar := .Values.sidecar.resources }}
{{- $mode := include "rbacd.istioMode" . }}
{{- $enforces := ne $mode "watch" }}
apiVersion: apps/v1
kind: Deployment
{{ include "rbacd.metadata" . }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if .Values.hostNetwork }}
    # A node has ports for one replica, and there may be no node to spare.
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
    {{- else }}
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
    {{- end }}
  selector:
    matchLabels: {{- include "rbacd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rbacd.labels" . | nindent 8 }}
        # rbacd must be able to start while no replica runs.
        sidecar.istio.io/inject: "false"
      annotations:
        {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "15014" }}
        {{- mergeOverwrite $scrape .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: rbacd
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      # A JWT key set may be behind a Service.
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- /* Kubernetes drops what is empty, which a GitOps tool could take for drift. */}}
      {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rbacd.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: rbacd
          image: {{ include "rbacd.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [rbacd]
          args:
            - serve
            - --kube
            {{- if .Values.hostNetwork }}
            - --shared-loopback
            {{- end }}
            - --namespace={{ $namespace }}
            - --server-name=rbacd.{{ $namespace }}.svc
            - --mesh-config-map={{ include "rbacd.meshConfigMap" . }}
            - --revision={{ include "rbacd.revision" . }}
            - --replica-name=$(POD_NAME)
            - --advertise-ip=$(POD_IP)
            - --http-addr=[::]:15014
            - --tls-http-addr=[::]:15015
            {{- if $mode }}
            {{- $istio := .Values.istio }}
            - --istio={{ $mode }}
            - --istio-namespace={{ $istio.namespace }}
            - --istio-revision={{ $istio.revision }}
            - --istio-ca-addr={{ $istio.caAddress | default (printf "istiod%s.%s.svc:15012" (include "rbacd.istioSuffix" .) $istio.namespace) }}
            - --istio-token-file=/var/run/secrets/istio/token
            - --reports-addr=[::]:15016
            {{- end }}
            {{- if $enforces }}
            - --tls-xds-addr=[::]:15012
            - --webhook-addr=[::]:15017
            - --workload-cert-ttl={{ .Values.workloadCertTTL }}
            - --sidecar-image={{ include "rbacd.image" . }}
            - --sidecar-image-pull-policy={{ .Values.image.pullPolicy }}
            - --sidecar-cpu-request={{ $sidecar.requests.cpu }}
            - --sidecar-memory-request={{ $sidecar.requests.memory }}
            - --sidecar-cpu-limit={{ $sidecar.limits.cpu }}
            - --sidecar-memory-limit={{ $sidecar.limits.memory }}
            {{- range .Values.image.pullSecrets }}
            - --sidecar-image-pull-secret={{ . }}
            {{- end }}
            {{- if (.Values.ambient).enabled }}
            - --ambient
            - --ztunnel-account={{ .Values.ambient.ztunnelAccount | default "istio-system/ztunnel" }}
            {{- end }}
            {{- end }}
            {{- range .Values.clusterRanges }}
            - {{ printf "--cluster-range=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
          ports:
            {{- if $enforces }}
            - { name: tls-xds, containerPort: 15012 }
            {{- end }}
            - { name: http, containerPort: 15014 }
            - { name: https-status, containerPort: 15015 }
            {{- if $mode }}
            - { name: grpc-reports, containerPort: 15016 }
            {{- end }}
            {{- if $enforces }}
            - { name: https-webhook, containerPort: 15017 }
            {{- end }}
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 3
            timeoutSeconds: 3
          # Not /ready: a restart would not help a replica that waits for the Kubernetes API.
          livenessProbe:
            httpGet: { path: /metrics, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The API server goes on calling a replica's webhooks until it learns that the Pod is leaving.
            preStop: { sleep: { seconds: 5 } }
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          {{- if $mode }}
          volumeMounts:
            - { name: istio-token, mountPath: /var/run/secrets/istio, readOnly: true }
      volumes:
        # For a certificate from istiod, which any Pod can get for its own account.
        - name: istio-token
          projected:
            sources:
              - serviceAccountToken: { audience: istio-ca, expirationSeconds: 3600, path: token }
          {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "rbacd.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "rbacd.selector" . | nindent 6 }}
---
apiVersion: v1
kind: Service
{{ include "rbacd.metadata" . }}
  {{- if $mode }}
  annotations:
    # Every sidecar must know it, whatever the mesh's default.
    networking.istio.io/exportTo: "*"
  {{- end }}
spec:
  selector: {{- include "rbacd.selector" . | nindent 4 }}
  ports:
    {{- if $enforces }}
    - { name: tls-xds, port: 15012, targetPort: tls-xds }
    {{- end }}
    - { name: http, port: 15014, targetPort: http }
    - { name: https-status, port: 15015, targetPort: https-status }
    {{- if $mode }}
    - { name: grpc-reports, port: 15016, targetPort: grpc-reports }
    {{- end }}
    {{- if $enforces }}
    - { name: https-webhook, port: 443, targetPort: https-webhook }
    {{- end }}
{{- if not $mode }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: istio
  namespace: {{ $namespace | quote }}
  labels: {{- include "rbacd.labels" . | nindent 4 }}
data:
  mesh: {{ toYaml .Values.meshConfig | quote }}
{{- end }}
