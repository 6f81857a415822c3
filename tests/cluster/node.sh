# A one-node Kubernetes cluster. Its components all act as the administrator.
node_ip=192.0.2.1

prepare_namespaces() {
  for folder in /run /var/lib /var/log /usr/libexec; do mount -t tmpfs tmpfs "$folder"; done
  for folder in /proc/sys/vm /proc/sys/kernel; do mount --bind -o ro "$folder" "$folder"; done
  # Control groups belong to the whole machine, and runc would leave one behind for each container.
  findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET | xargs -r -n 1 mount -o remount,bind,ro
  mount --make-rshared /
  mkdir "$state"
  ip link set lo up
  ip link add name eth0 type veth peer name nowhere
  ip address add "$node_ip/24" dev eth0
  ip link set eth0 up
  ip link set nowhere up
  ip route add default dev eth0
  echo 1 >/proc/sys/net/ipv4/ip_forward
}

start_control_plane() {
  cd "$state"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=cluster -keyout ca.key -out ca.crt 2>/dev/null
  openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=apiserver -CA ca.crt -CAkey ca.key -keyout api.key -out api.crt \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:$node_ip,IP:10.96.0.1" 2>/dev/null
  local token
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >tokens.csv
  {
    kubectl config set-cluster test --server="https://$node_ip:6443" --certificate-authority=ca.crt --embed-certs
    kubectl config set-credentials admin --token="$token"
    kubectl config set-context test --cluster=test --user=admin
    kubectl config use-context test
  } >/dev/null

  start etcd --data-dir=etcd --unsafe-no-fsync
  start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$node_ip \
    --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv --authorization-mode=RBAC \
    --service-account-issuer=https://kubernetes.default.svc.cluster.local \
    --service-account-key-file=api.key --service-account-signing-key-file=api.key \
    --service-cluster-ip-range=10.96.0.0/16 --kubelet-preferred-address-types=InternalIP
  await kubectl get --raw=/readyz
  start kube-controller-manager --kubeconfig="$KUBECONFIG" --secure-port=0 --leader-elect=false --root-ca-file=ca.crt \
    --allocate-node-cidrs --cluster-cidr=10.244.0.0/16
  start kube-scheduler --kubeconfig="$KUBECONFIG" --secure-port=0 --leader-elect=false
}

start_node() {
  mkdir cni hosts
  cat >cni/pods.conflist <<EOF
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
EOF
  cat >containerd.toml <<EOF
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  disable_cgroup = true
  disable_apparmor = true
  disable_hugetlb_controller = true
  restrict_oom_score_adj = true
  sandbox_image = "localhost/busybox:test"
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$state/cni" }
EOF
  cat >kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: { KubeletInUserNamespace: true }
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
clusterDomain: cluster.local
clusterDNS: [$node_ip]
resolvConf: ""
EOF
  start containerd --config=containerd.toml
  await ctr version
  start kubelet --config=kubelet.yaml --kubeconfig="$KUBECONFIG" --hostname-override=node --node-ip=$node_ip
  start kube-proxy --kubeconfig="$KUBECONFIG" --hostname-override=node --proxy-mode=nftables --oom-score-adj="$(</proc/self/oom_score_adj)" \
    --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
  start dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ --hostsdir="$state/hosts"
  await kubectl wait --for=condition=Ready node/node --timeout=5s
}

# Stands in for the cluster's DNS, for the Services that exist now.
publish_services() {
  local entry='{.spec.clusterIP} {.metadata.name}.{.metadata.namespace}.svc.cluster.local'
  kubectl get services -A -o jsonpath="{range .items[*]}$entry{'\n'}{end}" >"$state/hosts/services"
}
