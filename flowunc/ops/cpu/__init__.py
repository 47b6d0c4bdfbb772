"""CPU kernels and workarounds. The operations in `flowunc.ops` dispatch to them."""
