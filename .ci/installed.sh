#!/usr/bin/env bash
# Installs Lowtide into an empty environment, from a wheel or from this repository's git URL, and uses it outside the checkout.
# Then checks the light install.
set -euo pipefail

source=${1:?usage: installed.sh wheel|git}
repository=$(cd "$(dirname "$0")/.." && pwd)
uv=$repository/.venv/bin/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

if [ "$source" = wheel ]; then
    "$uv" build --quiet --wheel --out-dir dist "$repository"
    package=$(echo dist/*.whl)
else
    package=git+file://$repository
fi
"$uv" venv --quiet --python "$repository/.venv/bin/python" environment
"$uv" pip install --quiet --python environment/bin/python "$package"
export PATH=$work/environment/bin:$PATH
unset PYTHONPATH

python - <<'END'
import json, math
from importlib.resources import files

assert files("streams.http").joinpath("dashboard/assets/vendor/uplot.min.js").is_file()
with open("history.csv", "w") as history:
    print("unique_id,ds,cpu", file=history)
    for minute in range(300):
        print("n1", 1_800_000_000 + 60 * minute, 0.4 + 0.1 * math.sin(minute / 9), sep=",", file=history)
with open("events.jsonl", "w") as events:
    for event in (
        {"type": "node.up", "node": "n1", "region": "DE", "cpu": 8, "memory": "32Gi"},
        {"type": "grid", "region": "DE", "duration": "4h", "carbon": 400},
        {"type": "grid", "region": "DE", "start": 1_800_014_400, "duration": "20h", "carbon": 100},
        {"type": "job.submitted", "job": "a", "cpu": 8, "runtime": "1h", "max_delay": "8h"},
    ):
        print(json.dumps(event | {"time": 1_800_000_000}), file=events)
END

python -c "from lowtide import Client"
lowtide --help > /dev/null
lowtide schema events > schema.json
grep -q job.submitted schema.json
lowtide forecast history.csv --out forecast.csv
[ "$(wc -l < forecast.csv)" -eq 16 ]
lowtide simulate events.jsonl --policy learned --out decisions.jsonl > /dev/null
lowtide simulate events.jsonl --out decisions.jsonl > /dev/null
grep -q '"code":"carbon"' decisions.jsonl
lowtide demo --seconds 10 --json > demo.json
grep -q '"place"' demo.json

if lowtide export --out model.onnx 2> refusal.txt; then
    echo "export ran without its extra" >&2
    exit 1
fi
grep -qF "pip install '.[onnx]'" refusal.txt
echo "Installed from $source, Lowtide runs outside its checkout."

bash "$repository/.ci/installed-light.sh"
