#!/usr/bin/env bash
# Installs Debian's Slurm, MUNGE and MariaDB under $1, with a launcher for each program in $1/bin.
# The packages are unpacked, not installed, so this needs no root and starts no service.
set -euo pipefail

mkdir -p "${1:?usage: servers-slurm.sh DIRECTORY}/bin"
root=$(cd "$1" && pwd)
packages=(slurmctld slurmd slurmdbd slurm-client munge mariadb-server)
programs=(slurmctld slurmd slurmstepd slurmdbd sacct sacctmgr sbatch scancel scontrol sdiag sinfo squeue srun
    munge munged mungekey mariadbd)
unpacked=$root/slurm

if [ ! -d "$unpacked" ]; then
    work=$(mktemp -d "$root/slurm.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)"
        -o Debug::NoLocking=true)
    "${apt[@]}" update
    # The first command fetches the libraries that this machine lacks, the second the packages that it may already have.
    "${apt[@]}" install --download-only --no-install-recommends --yes "${packages[@]}"
    (cd "$work/cache/archives" && "${apt[@]}" download "${packages[@]}" slurm-wlm-basic-plugins mariadb-server-core)
    for package in "$work"/cache/archives/*.deb; do
        dpkg -x "$package" "$work/files"
    done
    mv "$work/files" "$unpacked"
fi

libraries=$(echo "$unpacked"/usr/lib/*-linux-gnu)
for program in "${programs[@]}"; do
    path=$unpacked/usr/sbin/$program
    [ ! -x "$path-wlm" ] || ln -sf "$program-wlm" "$path" # Slurm's daemons check their own program name
    [ -x "$path" ] || path=$unpacked/usr/bin/$program
    cat >"$root/bin/$program" <<END
#!/bin/sh
LD_LIBRARY_PATH="$libraries:$libraries/slurm-wlm:${libraries/\/slurm\/usr\//\/slurm\/}" exec "$path" "\$@"
END
    chmod +x "$root/bin/$program"
done
