"""The device mesh, the sharding rules, and the collectives that follow from them."""
