"""The driver for QEMU's microvm machine, from version 7.2 on."""
