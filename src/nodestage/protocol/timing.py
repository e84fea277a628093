"""Every time limit of a job, in one record that the flow and all of its nodes share.

A limit belongs here if something is given up when it expires. `cluster.time_scale` multiplies
them all. How often a display is refreshed, or a cache is tidied, is no limit and is not here.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

_MOST_UNRELAYED = 24  # nodes


@dataclass(frozen=True)
class Timing:
    """The limits, in seconds. Making one checks that they are in a workable order."""

    # Telling who is alive
    heartbeat_s: float = 2.0  # between heartbeats, from an agent and from the flow
    suspect_s: float = 6.0  # silence that confirms what a node's peers say: that it is lost
    presence_s: float = 7.0  # silence after which a flow no longer counts as following the job
    peer_silence_s: float = 30.0  # silence after which the nodes of an attempt give one up
    unreachable_s: float = 35.0  # with no connection from the flow to a node
    silence_s: float = 40.0  # with a connection, but no event in the node's journal
    elsewhere_s: float = 60.0  # a heartbeat in `output` this new: the job may live on another host
    outage_s: float = 600.0  # the scheduler, or every node at once, is out of the flow's reach
    quiet_s: float = 0.0  # between uses of a mailbox in a long step; see `sharing_a_disk`
    resting_s: float = 0.0  # the same while the first node relays for it. With 0, it never does

    # An agent's life
    idle_exit_s: float = 60.0  # with no work and no flow, it exits
    finished_exit_s: float = 20.0  # the same, once its attempt is over
    linger_s: float = 10.0  # after a preemption, for the flow to fetch its result
    save_s: float = 120.0  # for work under way to end once it is told to, such as a save
    exit_s: float = 300.0  # for an agent that is told to leave to save, upload and exit
    stuck_s: float = 300.0  # a call to the node's own disk that has not returned
    abandoned_s: float = 1800.0  # a step that makes no progress, with no flow to end it
    listing_s: float = 6 * 3600.0  # listing a source shows no progress, and may be 100 M files

    # Single calls
    quick_call_s: float = 10.0  # to a peer, or to a store for something that can be done without
    monitor_s: float = 15.0  # for an agent to answer `nodestage status` or `logs`
    call_s: float = 45.0  # a small read or write on a disk or in a store
    lock_s: float = 120.0  # for a lock that is only ever held briefly
    stall_s: float = 900.0  # long work, such as a copy, that makes no progress

    # Staging
    reach_s: float = 4.0  # to connect to one of a node's addresses, when they are tried
    idle_connection_s: float = 60.0  # a peer's connection that is silent, as it writes what it got
    long_poll_s: float = 2.0  # a node holds a peer's request, in the hope of having the answer
    starved_s: float = 2.0  # with no part coming in, a node looks beyond its usual peers
    peer_retry_s: float = 5.0  # a peer is out of reach, and staging goes on without it
    peer_stall_s: float = 20.0  # the same for one that answers, but makes no progress
    peer_grace_s: float = 30.0  # for a peer to send some parts, plus:
    peer_per_mib_s: float = 1.0  # for each MiB of them
    relay_s: float = 60.0  # for a node's parent in the relay to have the next chunk
    http_silence_s: float = 30.0  # of a web server, unless `storage_options` has a `timeout`
    object_silence_s: float = 60.0  # of S3, GCS or Azure
    throttle_s: float = 1800.0  # that a server's rate limit may hold up all requests
    room_s: float = 20.0  # for other runs on the node to give back room, unless they are staging
    finish_stream_s: float = 120.0  # after training, for a stream that fits to become whole

    # Training
    join_s: float = 120.0  # for a node to join an attempt
    straggler_s: float = 3.0  # for a node to join one that is ending, or to tell the real failure
    term_s: float = 5.0  # between SIGTERM and SIGKILL, at the least
    notice_s: float = 30.0  # that a scheduler's SIGTERM is taken to give, as Slurm's KillWait does
    frozen_s: float = 40.0  # a rank that is stopped by a signal, before the job counts as hung
    stacks_s: float = 20.0  # for the nodes to say where hung ranks are
    left_open_s: float = 60.0  # an open file that has not changed, before a cancel ignores it
    resume_s: float = 600.0  # a script that fails sooner may have failed on its checkpoint
    behind_s: float = 20.0  # a checkpoint that waits this long means that `output` is behind
    upload_s: float = 60.0  # for a small upload, and for `output` to return once the ranks end
    last_upload_s: float = 900.0  # the latter, where scratch ends with the allocation
    tell_result_s: float = 5.0  # for the nodes to fetch the result from the coordinator
    short_program_s: float = 60.0  # for one that runs before the ranks, such as `mpirun --version`
    meeting_s: float = 60.0  # for `doctor`'s ranks to meet, once they have started
    all_reduce_s: float = 180.0  # for `doctor`'s ranks to import torch, meet and finish
    last_validation_s: float = 5.0  # once asked to stop, the trainer drops a longer validation
    collective_s: float = 1800.0  # for all of the trainer's ranks to join in an all-reduce
    silent_work_s: float = 3600.0  # work that shows no progress, such as compiling a model

    # Back ends
    connect_s: float = 30.0  # to log in to a host, or exec into a pod, and start the remote helper
    answer_s: float = 15.0  # with nothing moving on that connection while a call waits
    host_down_s: float = 25.0  # of failed logins, after which a host is not tried again
    command_s: float = 120.0  # for a Slurm command; a remote helper left unused that long exits
    api_call_s: float = 20.0  # for Kubernetes's API server to answer
    submit_s: float = 60.0  # for a run that has taken an allocation's name to launch its agents
    provision_s: float = 300.0  # for a started pod to be sent the bundle
    journal_stall_s: float = 7.0  # without growth, after which a journal's agent counts as dead
    pod_fault_s: float = 40.0  # for a pod's fault to clear, where that is unlikely
    image_pull_s: float = 3600.0  # to pull an image, or for an autoscaler to add a node
    pending_s: float = 180.0  # for Slurm to take back a reason that says a job cannot start
    teardown_s: float = 60.0  # for a scheduler to finish with a job or a pod that has ended

    # Prefect
    prefect_start_s: float = 300.0  # for `serve`'s server to answer, or one of its commands to end
    prefect_stop_s: float = 20.0  # for `serve`'s server or worker to exit, before it is killed
    prefect_health_s: float = 10.0  # for one answer to whether the server is alive
    prefect_restart_s: float = 30.0  # for a server that is being restarted just as a run ends
    artifacts_s: float = 5.0  # for a run's last artifacts to be sent

    # Checks and benchmarks
    file_shown_s: float = 5.0  # for a shared file system to show a file that another host wrote
    gpu_driver_s: float = 180.0  # a driver that is not kept loaded takes a minute to wake 8 GPUs
    first_batch_s: float = 600.0  # for every node of `bench` to have read its first batch
    doctor_listing_s: float = 1800.0  # for `doctor` to list a source, and to read a byte of it

    def __post_init__(self) -> None:
        for shorter, longer, why in ORDER:
            if getattr(self, shorter) >= getattr(self, longer):
                raise ValueError(f"{shorter} must be less than {longer}: {why}.")

    def scaled(self, factor: float) -> Timing:
        """Multiply every limit. Heartbeats never get rarer, so any flow can follow any job."""
        limits = {name: seconds * factor for name, seconds in dataclasses.asdict(self).items()}
        limits |= {name: getattr(self, name) * max(factor, 1) for name in NEVER_SHORTER}
        return Timing(**limits | {"heartbeat_s": self.heartbeat_s * min(factor, 1)})

    def sharing_a_disk(self, nodes: int) -> Timing:
        """Space out the use of the mailboxes, so that more nodes do not load their disk more.

        A message may then wait for `quiet_s` at each end, which some limits must allow for.
        Where that period can grow no more, the first node relays for the others.
        """
        quiet_s = self.heartbeat_s * min(nodes, _MOST_UNRELAYED) / 8
        resting_s = 10 * quiet_s if nodes > _MOST_UNRELAYED else 0.0
        longer = ("suspect_s", "presence_s", "finished_exit_s", "journal_stall_s")
        limits = {name: getattr(self, name) + 2 * quiet_s for name in longer}
        return dataclasses.replace(self, quiet_s=quiet_s, resting_s=resting_s, **limits)


# A scale below 1 leaves these as they are. They wait for TCP, sshd, Slurm, Kubernetes, Prefect or
# another job's agents, and none of those gets faster with it.
NEVER_SHORTER = (
    *("connect_s", "answer_s", "host_down_s", "command_s", "api_call_s", "submit_s"),
    *("provision_s", "journal_stall_s", "pod_fault_s", "image_pull_s", "teardown_s"),
    *("elsewhere_s", "prefect_start_s", "prefect_stop_s", "prefect_health_s", "prefect_restart_s"),
    *("artifacts_s", "pending_s", "meeting_s"),
)

# The first limit of each row must be less than the second.
ORDER = (
    # Telling who is alive
    ("heartbeat_s", "suspect_s", "one late heartbeat is no sign of a fault"),
    ("heartbeat_s", "presence_s", "a flow that follows a job must not seem to come and go"),
    ("peer_silence_s", "unreachable_s", "the nodes know best whether one of them is lost"),
    ("unreachable_s", "silence_s", "a broken connection must not pass for a dead agent"),
    # An agent's life
    ("presence_s", "finished_exit_s", "an agent must outlast a pause in its flow's heartbeats"),
    ("finished_exit_s", "idle_exit_s", "an agent that is done has the least reason to stay"),
    ("save_s", "exit_s", "an agent that is told to leave has to save first"),
    ("exit_s", "outage_s", "a new run waits that long for the last one's agents to exit"),
    ("call_s", "stuck_s", "a call's own limit names the cause better than the watchdog"),
    ("stall_s", "abandoned_s", "a copy's own limit names the cause better than the watchdog"),
    # Staging
    ("quick_call_s", "idle_connection_s", "the caller is the one to give up on a call"),
    ("long_poll_s", "quick_call_s", "a request that is held must be answered in time"),
    ("heartbeat_s", "peer_stall_s", "a node that waits out `origin.bandwidth` is not stalled"),
    ("starved_s", "peer_stall_s", "other peers are tried before one is given up"),
    ("peer_stall_s", "relay_s", "a parent may itself be waiting for a node that lags"),
    ("http_silence_s", "stall_s", "a read is tried again before the copy is given up"),
    ("object_silence_s", "stall_s", "a read is tried again before the copy is given up"),
    # Training
    ("heartbeat_s", "quick_call_s", "a remote shell's request is held that long for output"),
    ("quick_call_s", "peer_silence_s", "a node must get a second try at its coordinator"),
    ("straggler_s", "peer_silence_s", "an attempt that is ending does not wait out a silence"),
    ("peer_silence_s", "join_s", "a node that has yet to join also has to hear from the flow"),
    ("peer_silence_s", "frozen_s", "a node that is frozen whole is lost, and has not hung"),
    ("term_s", "save_s", "a save under way gets longer than a rank that ignores SIGTERM"),
    ("left_open_s", "save_s", "a file that is only left open must not use up a cancel's time"),
    ("behind_s", "upload_s", "snapshots must stop piling up before an upload is given up"),
    ("upload_s", "last_upload_s", "a checkpoint that would be lost is worth the longer wait"),
    ("last_validation_s", "save_s", "the trainer has to save after it"),
    ("peer_silence_s", "collective_s", "the agents can name a lost node, and torch cannot"),
    # Back ends
    ("heartbeat_s", "journal_stall_s", "an agent that is still saving must not be killed"),
    ("answer_s", "host_down_s", "one broken connection does not show that a host is down"),
    ("answer_s", "command_s", "a remote helper must outlast the call that it is answering"),
    ("connect_s", "submit_s", "a submit may have to log in to its hosts again"),
    ("connect_s", "provision_s", "a pod must wait while the flow connects to it"),
    ("pod_fault_s", "image_pull_s", "a pull that is under way deserves more time than a fault"),
    # Prefect
    ("prefect_health_s", "prefect_restart_s", "a server that is restarting gets a second try"),
    # Checks and benchmarks
)
