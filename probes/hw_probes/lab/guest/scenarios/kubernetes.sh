# A cluster of one node, with a real API server, scheduler, kubelet and containerd. Everything listens in the guest.
NODE_ADDRESS=192.0.2.20

before_boot() {
    mv /lab/kubernetes/bin/* /usr/local/bin/
    mkdir -p /etc/kubernetes /etc/cni/net.d /root/.kube
    cd /etc/kubernetes
    token=$(python3 -c 'import secrets; print(secrets.token_hex())')
    echo "$token,admin,admin,system:masters" >tokens.csv
    openssl genrsa -out accounts.key 2048
    cat >/root/.kube/config <<END
{apiVersion: v1, kind: Config, current-context: lab,
 clusters: [{name: lab, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}],
 users: [{name: admin, user: {token: "$token"}}],
 contexts: [{name: lab, context: {cluster: lab, user: admin}}]}
END
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
resolvConf: ""
END
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:lab"
cni = { bin_dir = "/usr/lib/cni" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = true }
END
    cat >/etc/cni/net.d/lab.conflist <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.51.100.0/24", "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
    collect supervisor/tests/scenarios/test_kubernetes.py
}

serve() { systemd-run --quiet --unit="lab-$1" --property=Restart=on-failure "$@"; }

after_boot() {
    export KUBECONFIG=/root/.kube/config NODE_ADDRESS
    ip address add $NODE_ADDRESS/32 dev lo
    systemctl start containerd
    serve etcd --data-dir=/var/lib/lab-etcd --heartbeat-interval=500 --election-timeout=5000
    serve kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$NODE_ADDRESS --allow-privileged \
        --service-cluster-ip-range=203.0.113.0/24 --token-auth-file=/etc/kubernetes/tokens.csv --authorization-mode=RBAC \
        --service-account-issuer=lab --service-account-key-file=/etc/kubernetes/accounts.key \
        --service-account-signing-key-file=/etc/kubernetes/accounts.key --kubelet-preferred-address-types=InternalIP
    stage "importing the images"
    for image in /lab/kubernetes/*.tar; do ctr --namespace k8s.io images import "$image"; done
    stage "starting the cluster"
    timeout 900 sh -c 'until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 5; done'
    serve kube-controller-manager --kubeconfig=$KUBECONFIG --leader-elect=false --secure-port=0 \
        --controllers=daemonset,serviceaccount,nodelifecycle --node-monitor-grace-period=10m
    serve kube-scheduler --kubeconfig=$KUBECONFIG --leader-elect=false --secure-port=0
    serve kubelet --kubeconfig=$KUBECONFIG --config=/etc/kubernetes/kubelet.yaml --node-ip=$NODE_ADDRESS
    tests $(cat /lab/test-files)
}
