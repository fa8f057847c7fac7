# Shell settings and functions that the scripts in slurm/ share.

scripts=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
checkout=$(dirname "$scripts")
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Retry a command for up to a minute.
await() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.1
    done
}

need_programs() {
    local program
    for program; do
        command -v "$program" >/dev/null || fail "$program is missing; run slurm/install"
    done
}

need_root() { [[ $UID == 0 ]] || fail "only root can make the namespaces; use sudo"; }

is_guest() { grep -q 'User Mode Linux' /proc/cpuinfo; }

# Print the lines of cgroup.conf that keep the slurmd on PATH away from this machine's cgroups.
# From 24.05 on it sets them up even if no plugin uses them, and exits where it cannot.
no_cgroups() {
    local version
    version=$(slurmd -V)
    version=${version##* }
    if ((${version%%.*} >= 24)); then echo CgroupPlugin=disabled; else echo CgroupPlugin=cgroup/v1; fi
}
