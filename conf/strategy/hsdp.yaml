# Hybrid sharding: ZeRO-3 runs inside groups of replicas, and DDP runs between the groups.
uses: [dp, shard]
zero: 3
name: hsdp
