# Starts as root only to become the owner of /bundles, so that the bundle belongs to the host's user.
set -eu
# Docker creates a missing folder as root.
if [ "$(stat -c %u /bundles)" = 0 ] && [ -z "$(ls -A /bundles)" ]; then
    chown --reference=/work /bundles
fi
if [ -n "${HOST_BUNDLE:-}" ]; then
    set -- --out "/bundles/$(basename -- "$HOST_BUNDLE")" "$@" # a later --out wins
fi
user=$(stat -c %u /bundles)
export XDG_CACHE_HOME="/cache/$user"
exec setpriv --reuid "$user" --regid "$(stat -c %g /bundles)" --clear-groups sircplus calibrate "$@"
