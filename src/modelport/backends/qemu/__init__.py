"""Other CPUs, emulated by QEMU."""
