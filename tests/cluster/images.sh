# The images of the cluster. Nothing is pulled.

# The application and the sandbox, from this machine's static busybox.
import_busybox() {
  local buildah=(buildah --storage-driver=vfs) container
  install -D "$(command -v busybox)" busybox/usr/local/bin/busybox
  for applet in httpd rm sh sleep wget; do ln -s busybox "busybox/usr/local/bin/$applet"; done
  mkdir busybox/www
  echo orders | tee busybox/www/index.html >busybox/www/health
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" busybox /
  "${buildah[@]}" config --env=PATH=/usr/local/bin --cmd="sleep infinity" "$container"
  "${buildah[@]}" commit --quiet --rm "$container" docker-archive:busybox.tar:localhost/busybox:test >/dev/null
  ctr --namespace=k8s.io images import busybox.tar >/dev/null
}

# unpack PACKAGES FOLDER: the archive into FOLDER, and the image into the node as localhost/rbacd:VERSION.
unpack() {
  (cd "$1" && sha256sum --check SHA256SUMS)
  mkdir "$2"
  tar -x -f "$1"/rbacd-*.tar.gz -C "$2" --strip-components=1
  ctr --namespace=k8s.io images import "$1"/rbacd-*.oci.tar
}
