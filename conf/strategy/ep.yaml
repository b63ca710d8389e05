# Expert parallelism: every replica holds some of each layer's experts.
uses: [dp, ep]
name: ep
