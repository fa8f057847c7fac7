# Every host has three interfaces, each with a cable to the switch:
#   eth0  10.0.0.x  the cluster's network
#   eth1  10.0.1.x  leads nowhere, as a management port or a container bridge does
#   eth2  10.0.2.x  leads to the NFS server, and to no other host

file_server=10.0.2.1

number_of() { if [[ $1 == login ]]; then echo 10; else echo "1${1#n}"; fi; }

# address_of HOST [INTERFACE_NUMBER]
address_of() { echo "10.0.${2:-0}.$(number_of "$1")"; }

# Print a host's /etc/hosts.
host_names() {
    local host
    echo "127.0.0.1 localhost"
    for host in "${hosts[@]}"; do
        if [[ $host != "$1" || $own_name == reachable ]]; then
            echo "$(address_of "$host") $host"
        elif [[ $own_name == loopback ]]; then
            echo "127.0.1.1 $host"
        else
            echo "$(address_of "$host" 1) $host"
        fi
    done
}

build_switch() {
    inside switch ip -batch - <<END
link add cluster up type bridge
link add storage up type bridge
address add $file_server/24 dev storage
END
}

plug_in() {
    local i pid number
    pid=$(init_of "$1") number=$(number_of "$1")
    for i in 0 1 2; do
        # The cable of a host that was just powered off may still be there.
        inside switch ip link delete "$1-eth$i" 2>/dev/null || true
        # Enter only the network namespace, so that the pid still names the host. The hardware
        # address is fixed because the other hosts cache it across a reboot.
        nsenter --target "$(init_of switch)" --net ip link add "$1-eth$i" up type veth \
            peer name "eth$i" address "02:00:00:00:0$i:$number" netns "$pid"
        inside "$1" ip -batch - <<END
address add 10.0.$i.$number/24 dev eth$i
link set eth$i up
END
    done
    replug "$1"
    replug_storage "$1"
}

# Take a host off the bridge. Its link stays up, so its packets vanish without any error.
unplug() { inside switch ip link set "$1-eth0" nomaster; }
replug() { inside switch ip link set "$1-eth0" master cluster; }
unplug_storage() { inside switch ip link set "$1-eth2" nomaster; }

replug_storage() {
    inside switch ip link set "$1-eth2" master storage
    inside switch bridge link set dev "$1-eth2" isolated on
}

# Each of the two sends the other's packets to a hardware address that nobody has.
cut_pair() {
    local nobody=(dev eth0 lladdr 02:00:00:00:ff:ff nud permanent)
    inside "$1" ip neighbour replace "$(address_of "$2")" "${nobody[@]}"
    inside "$2" ip neighbour replace "$(address_of "$1")" "${nobody[@]}"
}

heal_pair() {
    inside "$1" ip neighbour flush to "$(address_of "$2")" nud all
    inside "$2" ip neighbour flush to "$(address_of "$1")" nud all
}
