# The shared folder. Each host mounts its own cached view of it over the same path, so a path means
# the same everywhere, and from outside the hosts it shows what the server really holds.

start_file_server() {
    [[ $storage == nfs* ]] || return 0
    local programs
    programs=$("$scripts/fetch" nfs)
    inside switch "$scripts/lib/nfs-server" "$programs" "$shared" &>"$dir/logs/nfs-server.log" ||
        fail "the NFS server did not start: $(cat "$dir/logs/nfs-server.log")"
}

mount_shared() {
    case $storage in
    fuse) mount_fuse "$1" ;;
    nfs3) mount_nfs "$1" "$shared" vers=3,mountproto=tcp,nolock ;;
    nfs4.2) mount_nfs "$1" / "vers=4.2,clientaddr=$(address_of "$1" 2)" ;;
    esac
}

# Like an NFS client, the kernel then caches attributes, names, and that a name was absent.
mount_fuse() {
    local remember=attr_timeout=$cache_s,entry_timeout=$cache_s,negative_timeout=$cache_s
    inside "$1" mkdir /run/export
    inside "$1" mount --bind "$shared" /run/export
    inside "$1" mount -t tmpfs tmpfs "$shared" # FUSE 2 mounts only on an empty folder
    inside "$1" bindfs -o "$remember" /run/export "$shared"
    inside "$1" pgrep --exact bindfs >"$dir/hosts/$1/bindfs.pid"
}

# mount_nfs HOST EXPORT OPTIONS
mount_nfs() {
    # Linux's own default for folders is 30 to 60 s, and for files 3 to 60 s.
    local remember=acdirmin=$cache_s,acdirmax=$((2 * cache_s)),acregmax=$((2 * cache_s))
    inside "$1" mount --internal-only -t nfs -o "$3,hard,proto=tcp,addr=$file_server,$remember" \
        "$file_server:$2" "$shared"
}

signal_fuse() { inside "$1" kill "-$2" "$(cat "$dir/hosts/$1/bindfs.pid")"; }

stall_host() {
    if [[ $storage == fuse ]]; then signal_fuse "$1" STOP; else unplug_storage "$1"; fi
}

unstall_host() {
    if [[ $storage == fuse ]]; then signal_fuse "$1" CONT; else replug_storage "$1"; fi
}
