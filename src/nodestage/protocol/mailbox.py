"""The files and variables through which an agent is reached."""

HEARTBEAT_S = 2.0
PING_S = 2.0
# Three missed pings mean that an orchestrator has gone.
PRESENCE_S = 3 * PING_S + 1
# An agent with no work and no word exits after this long; sooner once its work is over.
IDLE_EXIT_S = 60.0
SPENT_EXIT_S = 20.0
# Given to an agent for its address when it must find one by testing.
ANY_ADDRESS = "auto"
# The sender of messages that only look, and keep no agent from ending.
MONITOR = "onlooker"

# An agent's mailbox folder holds these.
JOB_FILE = "job.json"
CODE_FILE = "code.tar"
INBOX = "inbox"
JOURNAL = "journal.jsonl"
SECRETS_FILE = "secrets.json"  # only until the agent has read it
HOST_GPUS_FILE = "host-gpus"  # `nvidia-smi -L`, run outside the agent's container

SECRETS_VARIABLE = "NODESTAGE_SECRETS"
ECHO_VARIABLE = "NODESTAGE_ECHO"
