# From the last release's chart and binary to these, as docs/install.md tells it, while calls go on.

# unpack_as PACKAGES NAME: with NAME for the image's tag, since two commits can have one version.
unpack_as() {
  unpack "$1" "$2"
  local version
  version=$("$2/bin/rbacd" --version | sed 's/.* //; s/+.*//')
  ctr --namespace=k8s.io images tag "localhost/rbacd:$version" "localhost/rbacd:$2"
}

# pick EXPRESSION: of the JSON on standard input, which is `it`.
pick() { python3 -c 'import json, sys; it = json.load(sys.stdin); print(json.dumps(eval(sys.argv[1]), sort_keys=True))' "$1"; }

stored_ca() {
  kubectl get secret -n istio-system rbacd-ca -o jsonpath='{.metadata.uid} {.data}' | sha256sum
  kubectl get configmap -n mesh-lab rbacd-root-cert -o jsonpath='{.data}' | sha256sum
}

stored_history() {
  "$rbacd" history --kube -n mesh-lab -o json | pick 'it["revisions"]'
  for revision in 1 2 3 4; do "$rbacd" history --kube -n mesh-lab --show $revision -o json | pick it; done
}

has_revisions() { [ "$("$rbacd" history --kube -n mesh-lab -o json | pick 'len(it["revisions"])')" = "$1" ]; }

is_past() { [ $SECONDS -gt "$1" ]; }

has_called() { [ "$(wc -l <"calls-$1")" -gt "$2" ]; }

# has_fleet OLD NEW: all servers are new, and so many sidecars of each release are SYNCED.
has_fleet() {
  local version agents='[p["agentVersion"] for p in it["proxies"] if p["state"] == "SYNCED"]' found
  version=$("$rbacd" --version | sed 's/.* //')
  found=$("$rbacd" status --kube -o json | pick "[it['serverVersions'], $agents.count(None), $agents.count('$version')]")
  [ "$found" = "[{\"$version\": 2}, $1, $2]" ] || { echo "$found" >&2; return 1; }
}

# edit REVISION: applies standard input, which leaves that revision.
edit() {
  kubectl apply -f -
  await "$rbacd" wait --kube --timeout=120s
  await has_revisions "$1"
}

scenario() {
  local rbacd=$state/old/bin/rbacd release=(-n istio-system --wait --timeout=180s) lab=$root/examples/lab-2
  local certificate_seconds=60

  step "installing the last release"
  unpack_as "$2" old
  unpack_as "$1" new
  helm install rbacd "$3" "${release[@]}" --create-namespace \
    --set "image.repository=localhost/rbacd,image.tag=old,image.pullPolicy=Never,workloadCertTTL=${certificate_seconds}s"
  start_lab
  # The first revision is the empty namespace.
  edit 2 <<EOF
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata: {name: strict, namespace: mesh-lab}
spec: {mtls: {mode: STRICT}}
EOF
  edit 3 <"$lab/allow-nothing.yaml"
  edit 4 <"$lab/allow-client.yaml"
  stored_ca >ca
  stored_history >history
  start_calls client
  start_calls wrong-client

  step "upgrading the servers"
  rbacd=$state/new/bin/rbacd
  helm upgrade rbacd "$1"/rbacd-*.tgz "${release[@]}" --reset-then-reuse-values --set image.tag=new
  await has_fleet 4 0
  local upgraded=$SECONDS
  await "$rbacd" wait --kube --timeout=120s

  step "opening the CA and the history"
  stored_ca | diff ca -
  stored_history | diff history -

  step "editing and rolling back under the old sidecars"
  expect client /health 403
  sed 's|paths: .*|paths: [/, /health]|' "$lab/allow-client.yaml" | edit 5
  expect client /health orders
  "$rbacd" rollback --kube -n mesh-lab --to 4
  expect client /health 403

  step "outliving every certificate that the old servers issued"
  await is_past $((upgraded + certificate_seconds))

  step "mixing old and new sidecars, both ways"
  replace_pods version=v2 deploy/orders-v2
  kubectl get -n mesh-lab deploy/client -o json | sed 's/"\(name\|app\)": "client"/"\1": "new-client"/' | kubectl create -f -
  kubectl wait -n mesh-lab --for=condition=Available deploy/new-client --timeout=240s
  await has_fleet 3 2
  start_calls new-client
  await has_called new-client 100

  step "replacing the last old server"
  replace_pods version=v1 deploy/orders-v1
  end_calls client orders
  end_calls new-client orders
  end_calls wrong-client 403
  "$rbacd" status --kube
  stored_ca | diff ca -
}
