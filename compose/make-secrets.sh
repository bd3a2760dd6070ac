#!/bin/sh
# Writes random passwords and tokens to .env, beside this file. The volumes store them, so it never overwrites the file.
set -eu
file=$(dirname "$0")/.env
if [ -e "$file" ]; then
    echo "$file exists, and is left as it is."
    exit 0
fi
umask 077
for name in LOWTIDE_WORKER_TOKEN INFLUXDB_TOKEN INFLUXDB_PASSWORD GRAFANA_PASSWORD; do
    echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
done >"$file"
echo "Wrote $file."
