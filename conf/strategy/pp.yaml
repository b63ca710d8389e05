# Pipeline parallelism: every GPU holds some of the layers.
name: pp
uses: [pp]
