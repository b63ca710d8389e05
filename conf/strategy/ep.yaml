# Replicas that each hold some of the experts.
uses: [dp, ep]
name: ep
