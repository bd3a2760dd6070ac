#!/usr/bin/env bash
# Links a Java compiler in $1/bin, for the test that gives a broker a topic policy. Installs one if there is none.
set -euo pipefail

mkdir -p "${1:?usage: servers-javac.sh DIRECTORY}/bin"
root=$(cd "$1" && pwd)

if ! command -v javac > /dev/null && [ ! -x "$root/bin/javac" ]; then
    micromamba create --quiet --yes --prefix "$root/jdk" --channel conda-forge 'openjdk=17'
    ln -sf "$root/jdk/bin/javac" "$root/bin/javac"
fi
