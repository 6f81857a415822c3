# Values for Istio's chart `ztunnel`, installed in istio-system, with rbacd in rbacd-system.
xdsAddress: rbacd.rbacd-system.svc:15012
caAddress: rbacd.rbacd-system.svc:15012
trustBundleName: rbacd-root-cert

# By this label rbacd publishes its roots in ztunnel's namespace, and the offline commands know whose ztunnel it is.
podLabels:
  rbacd.io/control-plane: rbacd

env:
  # rbacd publishes its CA's revocation lists, if it has any, beside the roots.
  CRL_PATH: /var/run/secrets/istio/ca-crl.pem
  # The chart's own token is for the audience istio-ca, which rbacd refuses.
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
