#!/usr/bin/env bash
# Installs the Chromium that the dashboard's tests drive, from Debian's packages, and links it in $1/bin.
set -euo pipefail

mkdir -p "${1:?usage: servers-browser.sh FOLDER}/bin"

if ! command -v chromium > /dev/null; then
    as_root=()
    [ "$(id -u)" -eq 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
        chromium fonts-inter
fi
[ -e "$1/bin/chromium" ] || ln -sf "$(command -v chromium)" "$1/bin/chromium"
