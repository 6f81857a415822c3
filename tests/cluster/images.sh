# Images from this machine's own programs, so that nothing is pulled. deploy/Containerfile is not used.

# add_program ROOTFS SOURCE NAME: with the libraries that it needs.
add_program() {
  install -D "$2" "$1/usr/local/bin/$3"
  { ldd "$2" 2>/dev/null || true; } | { grep -o '/[^ ]*' || true; } | while read -r library; do install -D "$library" "$1$library"; done
}

# import_image NAME ROOTFS [buildah config flags...]
import_image() {
  local name=localhost/$1:test rootfs=$2 buildah=(buildah --storage-driver=vfs) container
  shift 2
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" "$rootfs" /
  "${buildah[@]}" config --env=PATH=/usr/local/bin "$@" "$container"
  "${buildah[@]}" commit --quiet --rm --disable-compression "$container" "docker-archive:$rootfs.tar:$name" >/dev/null
  ctr --namespace=k8s.io images import "$rootfs.tar" >/dev/null
  rm -r "$rootfs" "$rootfs.tar"
}

import_images() {
  add_program busybox "$(command -v busybox)" busybox
  for applet in httpd sh sleep wget; do ln -s busybox "busybox/usr/local/bin/$applet"; done
  mkdir busybox/www
  echo orders | tee busybox/www/index.html >busybox/www/health
  import_image busybox busybox --cmd="sleep infinity"

  add_program rbacd "$1" rbacd
  add_program rbacd "$(command -v envoy)" envoy
  add_program rbacd "$(command -v nft)" nft
  install -D -m 644 /etc/ssl/certs/ca-certificates.crt rbacd/etc/ssl/certs/ca-certificates.crt
  import_image rbacd rbacd --user=65532:65532
}
