#!/usr/bin/env bash
# Builds the serving and calibration images with buildah, calibrates in one, and gets a prediction
# from the other as non-root. Needs root, but no Docker engine and no image registry.
#
#   deploy/check-images.sh [OPTION...]
#
# Options go to `buildah bud`: for example --volume, to give pip a CA bundle, a pip.conf or wheels.
# BASE_FOLDER names a root file system to start from; otherwise debootstrap makes one.
# Everything is written under TMPDIR, which needs about 30 GB, and removed at the end.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
server=
clean_up() {
    if [ -n "$server" ]; then kill "$server" 2>/dev/null && wait "$server" || true; fi
    rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker
buildah=(buildah --root "$scratch/storage" --runroot "$scratch/run" --storage-driver vfs)
step() { printf '\n== %s (%s s)\n' "$1" "$SECONDS"; }
fail() { echo "FAILED: $1" >&2; exit 1; }

step "Base image"
if [ -z "${BASE_FOLDER:-}" ]; then
    BASE_FOLDER=$scratch/base
    debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates \
        bookworm "$BASE_FOLDER" >/dev/null
fi
base=$("${buildah[@]}" from scratch)
"${buildah[@]}" add --quiet "$base" "$BASE_FOLDER" /
"${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
"${buildah[@]}" commit --quiet --rm "$base" base

for target in serving calibration; do
    step "Building $target"
    "${buildah[@]}" bud --pull-never --build-arg BASE_IMAGE=localhost/base \
        --target $target --tag $target "$@" .
done
"${buildah[@]}" images
serving=$("${buildah[@]}" from --pull-never serving)
calibration=$("${buildah[@]}" from --pull-never calibration)

step "Making the demo's bundle as the image's own user"
install -d -m 1777 "$scratch/demo"
"${buildah[@]}" run --volume "$scratch/demo:/demo" "$calibration" \
    sircplus demo --folder /demo --no-serve

step "Calibrating as Compose does, for the owner of the folder"
owner=4321
install -d -o $owner -g $owner "$scratch/work"
install -d "$scratch/bundles" # as Docker creates a missing one
"${buildah[@]}" run --user $owner:$owner --volume "$scratch/demo:/demo:ro" \
    --volume "$scratch/work:/work" "$calibration" python -c "
import pathlib, torch
from sircplus_calibration.demo.model import train
torch.save(train(pathlib.Path('/demo/train')).state_dict(), 'best.pt')"
scripts=(--volume "$PWD/deploy/compose:/scripts:ro" --env HOST_BUNDLE=bundles/digits)
"${buildah[@]}" run --user 0:0 "${scripts[@]}" --volume "$scratch/demo:/demo:ro" \
    --volume "$scratch/work:/work" --volume "$scratch/bundles:/bundles" "$calibration" \
    sh /scripts/calibrate.sh --model sircplus_calibration.demo.model:DigitNet --checkpoint best.pt \
    --train /demo/train --val /demo/val --input-size 32 --channels 1 --resize squash \
    --mean 1 --std 1
[ "$(stat -c %u "$scratch/bundles/digits")" = $owner ] || fail "the bundle has the wrong owner"

step "Serving"
in_serving=("${buildah[@]}" run "$serving")
[ "$("${in_serving[@]}" id -u)" = 10001 ] || fail "the serving image has the wrong user"
"${in_serving[@]}" python -c 'import importlib.util as u; assert not u.find_spec("torch")'
port=$("${in_serving[@]}" python -c \
    'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
# Chroot isolation shares this machine's network, so the service is kept on loopback.
"${buildah[@]}" run "${scripts[@]}" --volume "$scratch/bundles:/bundles:ro" \
    --env SIRCPLUS_HOST=127.0.0.1 --env SIRCPLUS_PORT="$port" "$serving" sh /scripts/serve.sh \
    2>"$scratch/log" &
server=$!

mapfile -t health_check < <("${buildah[@]}" inspect --type image \
    --format '{{range slice .Docker.Config.Healthcheck.Test 1}}{{println .}}{{end}}' serving)
tries=60
until "${buildah[@]}" run --env SIRCPLUS_PORT="$port" "$serving" "${health_check[@]}" 2>/dev/null; do
    ((--tries)) || fail "the image's health check never passed: $(cat "$scratch/log")"
    sleep 1
done
answer=$(curl --silent --show-error --fail --noproxy '*' \
    --data-binary "@$scratch/demo/samples/clean/digit-3.png" "http://127.0.0.1:$port/v1/predict")
echo "$answer"
[[ $answer == *'"prediction":{"label":"3"'* ]] || fail "the answer is not the digit that was sent"
step "Passed"
