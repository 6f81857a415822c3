# Values for Istio's chart `cni`. istio-cni talks only to Kubernetes and ztunnel, so it needs no address of rbacd.
ambient:
  enabled: true
