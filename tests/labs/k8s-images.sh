#!/bin/bash
# tests/labs/k8s-images.sh FOLDER: build both targets of our Dockerfile with buildah, and write
# them to FOLDER/node.tar and FOLDER/worker.tar. For Debian 12, as root; it takes 20 GB.
#
# No registry is needed. The base stands in for python:3.11-slim, and is made by debootstrap: a
# minimal Debian with Python 3.11, its headers and pip, no compiler and no user but root.
set -euo pipefail
mkdir -p "${1:?name a folder}"
out=$(realpath "$1")
cd "$(dirname "$0")/../.."
if ! [[ -x /usr/bin/buildah && -x /usr/sbin/debootstrap ]]; then
    apt=(apt-get -qq -o DPkg::Lock::Timeout=600)
    "${apt[@]}" update
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends buildah debootstrap
fi
buildah() { command buildah --root "$out/storage" --runroot "$out/run" --storage-driver overlay "$@"; }
base=lab.local/python:3.11-slim

if ! buildah inspect $base &>/dev/null; then
    rm -rf "$out/base"
    /usr/sbin/debootstrap --variant=minbase --include=python3-venv,libpython3-dev,ca-certificates \
        bookworm "$out/base"
    chroot "$out/base" python3 -m venv /usr/local
    rm "$out"/base/var/cache/apt/archives/*.deb
    work=$(buildah from scratch)
    buildah add -q "$work" "$out/base" /
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env LANG=C.UTF-8 "$work"
    buildah commit -q --rm "$work" $base
    rm -rf "$out/base"
fi

# In the build, pip trusts what this machine trusts, and finds the wheels that it has on disk.
trusted=/etc/ssl/certs/ca-certificates.crt
printf '[global]\ncert = %s\nfind-links = %s\n' $trusted "${PIP_FIND_LINKS:-}" >"$out/pip.conf"
mounts=(-v "$out/pip.conf:/etc/pip.conf:ro")
for path in $trusted ${PIP_FIND_LINKS:-}; do [ ! -e "$path" ] || mounts+=(-v "$path:$path:ro"); done

build() { # TARGET INPUT...: it is built again only when its inputs have changed
    local target=$1 image=lab.local/nodestage-$1:1 recipe
    recipe=$(git ls-files -zco --exclude-standard "${@:2}" | xargs -0 cksum | cksum)
    [ "$(cat "$out/$target.recipe" 2>/dev/null)" != "$recipe" ] || return 0
    buildah build --isolation chroot --pull-never "${mounts[@]}" --build-arg BASE=$base \
        -f deployments/kubernetes/Dockerfile --target "$target" -t "$image" .
    rm -f "$out/$target.tar"
    buildah push -q "$image" "docker-archive:$out/$target.tar:$image"
    buildah rmi "$image"
    echo "$recipe" >"$out/$target.recipe"
}
build node deployments/kubernetes/Dockerfile constraints.txt
build worker deployments/kubernetes/Dockerfile constraints.txt pyproject.toml prefect.yaml src flows tasks trainer
