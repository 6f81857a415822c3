# One image serves the control plane, the sidecar and traffic capture. `make dist` builds it.
image:
  # Required. There is no default, because a bare name would be pulled from a public registry.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must exist in rbacd's namespace and in each injected one.
  pullSecrets: []

replicas: 2
# For up to 1,000 proxies. docs/performance.md has larger sizes.
resources:
  requests: { cpu: 100m, memory: 128Mi }
  limits: { memory: 1Gi }
nodeSelector: { kubernetes.io/os: linux }
tolerations: []
priorityClassName: ""
podAnnotations: {}
# For clusters whose API server cannot reach Pod addresses, such as EKS with an overlay network.
# Each replica then needs a node of its own, on which it takes ports 15012, 15014, 15015 and 15017.
hostNetwork: false
# More flags for `rbacd serve`.
extraArgs: []

# For a cluster that runs istiod. docs/migration.md has the steps.
istio:
  # "watch" answers questions about Istio's mesh, and changes no traffic.
  # "move" also injects the namespaces that are labelled istio.io/rev=rbacd, and signs with istiod's CA.
  mode: ""
  # Where istiod runs, and its revision.
  namespace: istio-system
  revision: default
  # HOST:PORT of the CA that signs for Istio's sidecars, if that is not istiod.
  caAddress: ""

# The value of the label istio.io/rev that this installation answers to. Beside Istio, "default" stands for "rbacd".
# Only "default" also answers to istio-injection=enabled and sidecar.istio.io/inject=true.
revision: default

# All Pod and Service ranges, within which sidecars use mTLS. If empty, rbacd finds them.
clusterRanges: []

# The life of a workload's certificate.
workloadCertTTL: 24h

# Istio's MeshConfig. Policies in rootNamespace apply to the whole mesh. Beside Istio, istiod's is read instead.
meshConfig:
  rootNamespace: istio-system
  trustDomain: cluster.local

ambient:
  # Serves ztunnel and waypoints in place of istiod. istio/ has the values for Istio's charts of ztunnel and istio-cni.
  enabled: false
  # Whoever can run a Pod as this account gets the identities of the ambient Pods on that Pod's node.
  ztunnelAccount: istio-system/ztunnel

sidecar:
  resources:
    requests: { cpu: 50m, memory: 64Mi }
    limits: { cpu: "2", memory: 1Gi }

crds:
  # Installs those that the cluster lacks. They are never deleted, because that would delete every policy.
  install: true

alerts:
  # Creates a PrometheusRule from alerts.yaml. Needs the Prometheus Operator.
  enabled: false
  labels: {}

dashboard:
  # Puts dashboard.json in a ConfigMap, with the label by which Grafana's sidecar finds it.
  enabled: false
  labels: { grafana_dashboard: "1" }
