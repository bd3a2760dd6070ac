#!/usr/bin/env bash
# Installs the light build into an empty environment, checks its size, and runs a job with its agent and client.
# The worker comes from the checkout's environment.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
full=$repository/.venv/bin
uv=${UV:-$full/uv}
work=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null || true; wait; rm -rf "$work"' EXIT
cd "$work"

"$uv" venv --quiet --python "$full/python" environment
"$uv" pip install --quiet --compile-bytecode --python environment/bin/python "$repository/light"
megabytes=$(($(du -sk --apparent-size environment | cut -f1) * 1024 / 1000000))
[ "$megabytes" -lt 150 ] || { echo "The light install has $megabytes MB; the limit is 150 MB." >&2; exit 1; }
export PATH=$work/environment/bin:$PATH XDG_CONFIG_HOME=$work/config XDG_STATE_HOME=$work/state
unset PYTHONPATH

lowtide --help > /dev/null
for command in serve demo "simulate /dev/null"; do
    lowtide $command > refusal.txt 2>&1 && exit 1
    grep -q "needs the full install" refusal.txt || { cat refusal.txt >&2; exit 1; }
done

read -r kafka_port http_port < <("$full/python" -c \
    "from streams.kafka.local import find_free_port; print(find_free_port(), find_free_port())")
LOWTIDE_KAFKA_PARTITIONS=1 "$full/lowtide" serve --kafka-port "$kafka_port" --port "$http_port" > serve.log 2>&1 &
export LOWTIDE_BROKER=127.0.0.1:$kafka_port LOWTIDE_URL=http://127.0.0.1:$http_port
until curl -sf "$LOWTIDE_URL/readyz" > /dev/null; do
    kill -0 $! || { cat serve.log >&2; exit 1; }
    sleep 0.5
done
lowtide agent --cpu 1 > /dev/null &
timeout 180 lowtide submit --wait --job first -- python -c "import sys; print(sys.prefix)" > output.txt
grep -qxF "$work/environment" output.txt
timeout 180 python - <<'END'
from lowtide import Client

with Client() as client:
    assert client.wait(client.resubmit("first")).outcome == "finished"
END
for command in jobs nodes queues report "explain first" "logs first" "schedule list"; do
    lowtide $command > /dev/null
done
echo "The light install has $megabytes MB, and runs a job."
