# Lab 2's Pods, and calls between them. $rbacd is the command line in use.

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

start_lab() {
  lab_workloads | kubectl apply -f -
  publish_services
  kubectl wait -n mesh-lab --for=condition=Available deployments --all --timeout=240s
  "$rbacd" wait --kube --timeout=120s
}

# start_calls DEPLOYMENT: calls the orders Service from one Pod, until end_calls.
declare -A callers
start_calls() {
  # shellcheck disable=SC2016
  kubectl exec -n mesh-lab "deploy/$1" -- sh -c 'left=20000; rm -f /www/enough
    while [ $((left -= 1)) -gt 0 ] && [ ! -e /www/enough ]; do wget -q -O - http://orders-v1/ 2>&1; sleep 0.05; done
    echo done' >"$state/calls-$1" &
  callers[$1]=$!
  await test -s "$state/calls-$1"
}

# end_calls DEPLOYMENT TEXT: the calls have gone on until now, and each gave TEXT.
end_calls() {
  local calls=$state/calls-$1
  kill -0 "${callers[$1]}"
  kubectl exec -n mesh-lab "deploy/$1" -- sh -c ': >/www/enough'
  wait "${callers[$1]}"
  sort "$calls" | uniq -c
  [ "$(grep -v -F "$2" "$calls")" = "done" ] || { echo "calls of $1 went wrong" >&2; return 1; }
}

# replace_pods SELECTOR DEPLOYMENT...: restarts them, and waits until the Pods of SELECTOR are gone.
replace_pods() {
  local old
  mapfile -t old < <(kubectl get pods -n mesh-lab -l "$1" -o name)
  kubectl rollout restart -n mesh-lab "${@:2}"
  kubectl wait -n mesh-lab --for=delete "${old[@]}" --timeout=240s
}
