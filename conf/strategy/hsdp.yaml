# zero3 inside groups of replicas, and DDP between the groups.
uses: [dp, shard]
zero: 3
name: hsdp
