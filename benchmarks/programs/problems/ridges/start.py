"""A design and its three settings. Each design wants settings of its own."""

# EVOLVE-BLOCK-START
design = "flat"  # one of: flat, layered, interleaved, doubly_recursive
gain = 0.5
decay = 0.5
spread = 0.5
# EVOLVE-BLOCK-END


def configure():
    return design, (gain, decay, spread)
