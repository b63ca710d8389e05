# This preset is another name for zero2.
defaults: [zero2, _self_]
name: sharded_ddp
