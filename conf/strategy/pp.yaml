# Every GPU holds some of the layers.
name: pp
uses: [pp]
