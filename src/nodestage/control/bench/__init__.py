"""`nodestage bench`: can these disks feed these accelerators?"""
