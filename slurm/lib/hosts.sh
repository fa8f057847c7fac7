# A host is a set of namespaces, held by its first process, lib/init. When that process is killed,
# the kernel kills all the others. The switch is such a host too, so this machine's network is
# never touched.

nodes=(n1 n2 n3)
hosts=(login "${nodes[@]}")
namespaces=(--mount --uts --ipc --net --pid --cgroup)

# Print the pid of the host's first process, if it runs. A pid can be reused, so check whose it is.
init_of() {
    local pid words
    { read -r pid <"$dir/hosts/$1/pid" && mapfile -d '' words <"/proc/$pid/cmdline"; } 2>/dev/null &&
        [[ ${words[*]} == *"/lib/init $dir $1" ]] && echo "$pid"
}

is_on() { init_of "$1" >/dev/null; }

# inside HOST COMMAND...
inside() { nsenter --target "$(init_of "$1")" "${namespaces[@]}" "${@:2}"; }

boot() {
    local own=$dir/hosts/$1 log=$dir/logs/$1-boot.log parent
    rm -rf "$own"
    mkdir -p "$own/spool"
    host_names "$1" >"$own/etc-hosts"
    setsid unshare "${namespaces[@]}" --fork "$scripts/lib/init" "$dir" "$1" </dev/null &>"$log" &
    parent=$!
    disown
    until [[ -e $own/booted ]]; do
        kill -0 "$parent" 2>/dev/null || fail "$1 did not boot: $(cat "$log")"
        sleep 0.02
    done
    pgrep --parent "$parent" >"$own/pid"
}

halt() {
    local pid
    pid=$(init_of "$1") || return 0
    kill -KILL "$pid"
    await test ! -e "/proc/$pid" || fail "$1 does not halt; its first process is $pid"
}
