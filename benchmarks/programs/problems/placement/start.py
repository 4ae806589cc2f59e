"""Services on four hosts: those that talk belong together, but a crowded host is slow."""


def place():
    host = {}
    # EVOLVE-BLOCK-START
    host["s00"] = "east"  # one of: east, west, north, south
    host["s01"] = "west"  # one of: east, west, north, south
    host["s02"] = "north"  # one of: east, west, north, south
    host["s03"] = "south"  # one of: east, west, north, south
    host["s04"] = "east"  # one of: east, west, north, south
    host["s05"] = "west"  # one of: east, west, north, south
    host["s06"] = "north"  # one of: east, west, north, south
    host["s07"] = "south"  # one of: east, west, north, south
    host["s08"] = "east"  # one of: east, west, north, south
    host["s09"] = "west"  # one of: east, west, north, south
    host["s10"] = "north"  # one of: east, west, north, south
    host["s11"] = "south"  # one of: east, west, north, south
    host["s12"] = "east"  # one of: east, west, north, south
    host["s13"] = "west"  # one of: east, west, north, south
    host["s14"] = "north"  # one of: east, west, north, south
    host["s15"] = "south"  # one of: east, west, north, south
    host["s16"] = "east"  # one of: east, west, north, south
    host["s17"] = "west"  # one of: east, west, north, south
    host["s18"] = "north"  # one of: east, west, north, south
    host["s19"] = "south"  # one of: east, west, north, south
    host["s20"] = "east"  # one of: east, west, north, south
    host["s21"] = "west"  # one of: east, west, north, south
    host["s22"] = "north"  # one of: east, west, north, south
    host["s23"] = "south"  # one of: east, west, north, south
    host["s24"] = "east"  # one of: east, west, north, south
    host["s25"] = "west"  # one of: east, west, north, south
    host["s26"] = "north"  # one of: east, west, north, south
    host["s27"] = "south"  # one of: east, west, north, south
    # EVOLVE-BLOCK-END
    return host
