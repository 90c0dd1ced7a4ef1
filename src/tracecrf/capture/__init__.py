"""Traces a process tree, through the kernel or with strace. Either way, the result is strace's text."""
