# What an operator does, from `helm install` to `helm uninstall`.

# The lab's own manifests, with busybox for both applications. Its sleep and httpd ignore SIGTERM as process 1.
lab_workloads() {
  sed -e 's|image: .*|image: localhost/busybox:test|' \
    -e 's|^\( *\)args: .*|\1command: [httpd, -f, -p, "8080", -h, /www]\n\1lifecycle: {preStop: {sleep: {seconds: 3}}}|' \
    -e 's|^\( *\)serviceAccountName: .*|&\n\1terminationGracePeriodSeconds: 8|' "$root/examples/lab-2/workloads.yaml"
}

# expect DEPLOYMENT PATH TEXT: a call of the orders Service gives TEXT.
expect() {
  local answer
  answer=$(kubectl exec -n mesh-lab "deploy/$1" -- wget -q -O - "http://orders-v1$2" 2>&1) || true
  [[ $answer == *"$3"* ]] || { echo "$1 called $2 and got: $answer" >&2; return 1; }
}

enforce() {
  kubectl apply -f "$root/examples/lab-2/$1"
  "$rbacd" wait --kube --timeout=120s
}

# The client's sidecar keeps its connections to the servers' sidecars open from one call to the next.
roll_under_traffic() {
  local calls=$state/calls
  # shellcheck disable=SC2016
  kubectl exec -n mesh-lab deploy/client -- sh -c 'left=5000
    while [ $((left -= 1)) -gt 0 ] && [ ! -e /www/enough ]; do wget -q -O - http://orders-v1/ 2>&1; sleep 0.05; done
    echo done' >"$calls" &
  local traffic=$!
  await grep -q orders "$calls"
  local old
  mapfile -t old < <(kubectl get pods -n mesh-lab -l app=orders-v1 -o name)
  kubectl rollout restart -n mesh-lab deploy/orders-v1 deploy/orders-v2
  kubectl wait -n mesh-lab --for=delete "${old[@]}" --timeout=240s
  kill -0 "$traffic"
  kubectl exec -n mesh-lab deploy/client -- sh -c ': >/www/enough'
  wait "$traffic"
  sort "$calls" | uniq -c
  [ "$(sort -u "$calls")" = $'done\norders' ] || { echo "calls failed during the update" >&2; return 1; }
  [ -z "$(kubectl get events -n mesh-lab --field-selector reason=FailedPreStopHook -o name)" ]
}

scenario() {
  local rbacd=$1 chart=(rbacd "$root/deploy" -n istio-system --wait --timeout=180s
    --set "image.repository=localhost/rbacd,image.tag=test,image.pullPolicy=Never")

  step "installing the chart"
  helm install "${chart[@]}" --create-namespace

  step "starting injected Pods"
  lab_workloads | kubectl apply -f -
  publish_services
  kubectl wait -n mesh-lab --for=condition=Available deployments --all --timeout=240s
  "$rbacd" wait --kube --timeout=120s
  "$rbacd" status --kube
  expect wrong-client / orders

  step "denying by default, then allowing one identity"
  enforce allow-nothing.yaml
  expect client / 403
  enforce allow-client.yaml
  expect client / orders
  expect client /health 403
  expect wrong-client / 403

  step "replacing the servers under traffic, with the kubelet's probes under default deny"
  roll_under_traffic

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
