# Values for Istio's chart `ztunnel`, installed in istio-system, with rbacd in rbacd-system.
xdsAddress: rbacd.rbacd-system.svc:15012
caAddress: rbacd.rbacd-system.svc:15012
trustBundleName: rbacd-root-cert

# By this label the offline commands know whose verdicts ztunnel gives.
podLabels:
  rbacd.io/control-plane: rbacd

# The chart's own token is for the audience istio-ca, which rbacd refuses.
env:
  AUTH_TOKEN: /var/run/secrets/rbacd/token
volumeMounts:
  - name: rbacd-token
    mountPath: /var/run/secrets/rbacd
    readOnly: true
volumes:
  - name: rbacd-token
    projected:
      sources:
        - serviceAccountToken:
            path: token
            audience: rbacd
            expirationSeconds: 43200
