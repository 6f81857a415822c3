apiVersion: v2
name: rbacd
description: An Envoy control plane for Istio authorization policies
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecars and ServiceCIDRs are stable from here on.
kubeVersion: ">=1.33.0-0"
