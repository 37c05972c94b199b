# images.sh CHECKOUT PACKAGE VERSION FOLDER, as root: writes the Kubernetes lab's two images into FOLDER.
# It uses no registry. The base is bootstrapped, in place of debian:12-slim.
set -eu

work=$(mktemp -d -p /var/tmp)
trap 'rm -rf --one-file-system "$work"' EXIT
buildah() { command buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs "$@"; }

mmdebstrap --quiet --mode=unshare --variant=apt --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$work/base.tar"
base=$(buildah from scratch)
buildah add --quiet "$base" "$work/base.tar" /
buildah commit --quiet --rm "$base" localhost/debian:lab

mkdir -p "$work/context/dist"
cp "$2" "$work/context/dist"
buildah build --quiet --isolation chroot --build-arg BASE=localhost/debian:lab \
    --file "$1/supervisor/deploy/kubernetes/Dockerfile" --tag "docker.io/library/humanwork-sandbox:$3" "$work/context"
buildah push --quiet "humanwork-sandbox:$3" "docker-archive:$4/sandbox.tar:docker.io/library/humanwork-sandbox:$3"

pause=$(buildah from scratch)
buildah copy --quiet "$pause" /usr/bin/catatonit /pause
buildah config --entrypoint '["/pause", "-P"]' "$pause"
buildah commit --quiet --rm "$pause" "docker-archive:$4/pause.tar:localhost/pause:lab"
