#!/usr/bin/env bash
# Installs the programs that the executor and deployment tests run, under $1, and links them in $1/bin.
set -euo pipefail

mkdir -p "${1:?usage: servers-hosts.sh FOLDER}/bin"
root=$(cd "$1" && pwd)
prefix=$root/hosts
programs=(etcd kube-apiserver kube-scheduler docker-compose)

for program in "${programs[@]}"; do
    if [ ! -x "$prefix/bin/$program" ]; then
        rm -rf "$prefix"
        micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge \
            'kubernetes-server=1.34' etcd docker-compose
    fi
    ln -sf "$prefix/bin/$program" "$root/bin/$program"
done

# For promtool, Prometheus and InfluxDB, which conda-forge lacks or has only in part.
"$(dirname "$0")/servers-feeds.sh" "$root"
