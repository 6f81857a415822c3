# What an operator does, from `helm install` to `helm uninstall`.

scenario() {
  step "unpacking the packages"
  local rbacd chart=(rbacd "$1"/rbacd-*.tgz -n istio-system --wait --timeout=180s
    --set "image.repository=localhost/rbacd,image.pullPolicy=Never")
  unpack "$1" new
  rbacd=$state/new/bin/rbacd

  step "installing the chart"
  helm install "${chart[@]}" --create-namespace

  step "starting injected Pods"
  start_lab
  local version
  version=$("$rbacd" --version)
  PATH="$state/new/bin:$PATH" kubectl rbacd status | tee status
  grep -q -F "Servers: 2 on ${version#rbacd }" status
  [ "$(grep -c "SYNCED.* ${version#rbacd }$" status)" = 4 ]
  expect wrong-client / orders

  step "denying by default, then allowing one identity"
  enforce allow-nothing.yaml
  expect client / 403
  enforce allow-client.yaml
  expect client / orders
  expect client /health 403
  expect wrong-client / 403

  step "replacing the servers under traffic, with the kubelet's probes under default deny"
  # The client's sidecar keeps its connections to the servers' sidecars open from one call to the next.
  start_calls client
  replace_pods app=orders-v1 deploy/orders-v1 deploy/orders-v2
  end_calls client orders
  [ -z "$(kubectl get events -n mesh-lab --field-selector reason=FailedPreStopHook -o name)" ]

  step "replacing every replica of rbacd"
  helm upgrade "${chart[@]}" --set-string podAnnotations.upgraded=true
  kubectl delete -n mesh-lab authorizationpolicy/allow-client
  await "$rbacd" wait --kube --timeout=120s
  expect client / 403

  step "moving rbacd to the node's network, and upgrading it there"
  helm upgrade "${chart[@]}" --set hostNetwork=true,replicas=1
  helm upgrade "${chart[@]}" --set hostNetwork=true,replicas=1 --set-string podAnnotations.upgraded=again
  kubectl rollout status -n istio-system deploy/rbacd --timeout=180s
  await kubectl apply -f "$root/examples/lab-2/allow-client.yaml"
  await "$rbacd" wait --kube --timeout=120s
  expect client / orders
  kubectl delete -n mesh-lab authorizationpolicy/allow-client
  "$rbacd" wait --kube --timeout=120s

  step "uninstalling"
  helm uninstall rbacd -n istio-system --wait
  kubectl get -n mesh-lab authorizationpolicy/allow-nothing
  expect client / 403
}
