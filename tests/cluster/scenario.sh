# What an operator does, from `helm install` to `helm uninstall`.

# The lab's own manifests, with busybox for both applications. Its sleep and httpd ignore SIGTERM as process 1.
lab_workloads() {
  sed -e 's|image: .*|image: localhost/busybox:test|' \
    -e 's|args: .*|command: [httpd, -f, -p, "8080", -h, /www]|' \
    -e 's|^\( *\)serviceAccountName: .*|&\n\1terminationGracePeriodSeconds: 5|' "$root/examples/lab-2/workloads.yaml"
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

  step "passing the kubelet's probes under default deny"
  kubectl rollout restart -n mesh-lab deploy/orders-v1
  kubectl rollout status -n mesh-lab deploy/orders-v1 --timeout=180s

  step "replacing every replica of rbacd"
  helm upgrade "${chart[@]}" --set-string podAnnotations.upgraded=true
  kubectl delete -n mesh-lab authorizationpolicy/allow-client
  await "$rbacd" wait --kube --timeout=120s
  expect client / 403

  step "uninstalling"
  helm uninstall rbacd -n istio-system --wait
  kubectl get -n mesh-lab authorizationpolicy/allow-nothing
  expect client / 403
}
