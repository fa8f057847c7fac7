# Slurm on the hosts: the controller on login, and a slurmd on each node.

use_slurm() {
    export SLURM_CONF=$dir/slurm.conf
    if [[ $slurm_dir ]]; then PATH=$slurm_dir/commands:$PATH; fi
}

# configure_slurm [LINE...]: of two lines with one key, Slurm takes the later.
configure_slurm() {
    use_slurm
    mkdir "$dir/state"
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
    # Fake GPUs must be device files, or Slurm leaves CUDA_VISIBLE_DEVICES empty.
    ln -s /dev/null "$dir/gpu0"
    ln -s /dev/zero "$dir/gpu1"
    echo "Name=gpu File=$dir/gpu[0-1] Flags=nvidia_gpu_env" >"$dir/gres.conf"
    cat >"$SLURM_CONF" <<END
ClusterName=hosts
SlurmctldHost=login($(address_of login))
SlurmUser=root
AuthInfo=socket=/run/munge.sock,cred_expire=5
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/hosts/%n/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile=$dir/logs/slurmctld.log
SlurmdLogFile=$dir/logs/%n-slurmd.log
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
# A step can take 90 s to give up on a cut-off srun, and after the usual 60 its node is drained.
UnkillableStepTimeout=600
SlurmdTimeout=20
MessageTimeout=10
ReturnToService=2
NodeName=n[1-3] NodeAddr=10.0.0.[11-13] CPUs=8 RealMemory=256000 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=5
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
END
    if [[ $slurm_dir ]]; then echo "PluginDir=$slurm_dir/plugins" >>"$SLURM_CONF"; fi
    if [[ $cgroups == yes ]]; then track_by_cgroup; else track_by_parent; fi
    printf '%s\n' "$@" >>"$SLURM_CONF"
}

track_by_parent() {
    no_cgroups >"$dir/cgroup.conf"
    cat >>"$SLURM_CONF" <<END
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectTypeParameters=CR_CPU
END
}

track_by_cgroup() {
    cat >"$dir/cgroup.conf" <<END
CgroupPlugin=cgroup/v2
IgnoreSystemd=yes
ConstrainRAMSpace=yes
ConstrainSwapSpace=yes
END
    cat >>"$SLURM_CONF" <<END
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2000
END
}

start_slurm() {
    local log=$dir/logs/$1-boot.log
    use_slurm
    start_daemons "$1" &>>"$log" || fail "Slurm did not start on $1: $(cat "$log")"
}

start_daemons() {
    inside "$1" munged --force --key-file="$dir/munge.key" --socket=/run/munge.sock \
        --pid-file=/run/munged.pid --seed-file=/run/munge.seed \
        --log-file="$dir/logs/$1-munged.log" || return
    if [[ $1 == login ]]; then
        inside login slurmctld -c
    elif [[ $cgroups == yes ]]; then
        inside "$1" sh -ec 'echo $$ >/sys/fs/cgroup/system.slice/slurmd.service/cgroup.procs; slurmd -c'
    else
        inside "$1" slurmd -c
    fi
}

is_usable() { [[ $(inside login sinfo -h -n "$1" -p low -o %t 2>/dev/null) =~ ^(idle|mix|alloc)$ ]]; }

await_node() { await is_usable "$1" || fail "$1 did not come up; see $dir/logs"; }

# Without this, a job of a lost node stays RUNNING if the node returns quickly.
mark_down() {
    use_slurm
    inside login scontrol update NodeName="$1" State=DOWN Reason=power
}
