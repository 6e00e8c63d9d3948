"""The supervisor: the first process of every sandbox, which runs commands and moves files for the host.

These modules are sent as source to whichever Python the sandbox has. They must run on 3.7, import only each other and
the standard library, and import little, because every episode waits for them.
"""
