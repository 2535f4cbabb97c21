# Serves the demo, or the bundle that HOST_BUNDLE names. Its parent folder is mounted on /bundles.
set -eu
if [ -z "${HOST_BUNDLE:-}" ]; then
    exec sircplus serve /demo/bundle --samples /demo/samples "$@"
fi
exec sircplus serve "/bundles/$(basename -- "$HOST_BUNDLE")" "$@"
