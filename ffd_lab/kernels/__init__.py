"""The packed cache, and the back ends that decode from it. Use them through `ffd_lab`."""
