"""`nodestage bench`: measuring whether the nodes' disks can feed their accelerators."""
