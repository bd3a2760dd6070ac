#!/usr/bin/env bash
# Installs InfluxDB, VictoriaMetrics, Prometheus and node_exporter under $1, with their programs linked in $1/bin.
# Debian's packages are unpacked, not installed, so this needs no root and starts no service.
set -euo pipefail

mkdir -p "${1:?usage: servers-feeds.sh FOLDER}/bin"
root=$(cd "$1" && pwd)
packages=(influxdb victoria-metrics prometheus prometheus-node-exporter)
programs=(influxd victoria-metrics prometheus promtool prometheus-node-exporter)
unpacked=$root/feeds

if [ ! -d "$unpacked" ]; then
    work=$(mktemp -d "$root/feeds.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache"
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update
    (cd "$work" && "${apt[@]}" download "${packages[@]}")
    for package in "$work"/*.deb; do
        dpkg -x "$package" "$work/files"
    done
    mv "$work/files" "$unpacked"
fi

for program in "${programs[@]}"; do
    ln -sf "$unpacked/usr/bin/$program" "$root/bin/$program"
done
