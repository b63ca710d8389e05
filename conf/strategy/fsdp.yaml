# This preset is another name for zero3.
defaults: [zero3, _self_]
name: fsdp
